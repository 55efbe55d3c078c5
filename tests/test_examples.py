"""Each example runs as a user would run it, at a small size, and prints what it promises."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparsa

EXAMPLES = Path(__file__).parents[1] / "examples"


def printed_by(name, *arguments, launcher=()):
    command = [sys.executable, *launcher, EXAMPLES / name, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    if "OSError" in result.stderr and "huggingface.co" in result.stderr:
        pytest.skip("cannot fetch the model")
    assert result.returncode == 0, result.stderr
    return result.stdout


def numbers_after(label, text):
    return [float(number) for number in re.findall(rf"{label} +([\d.e+-]+)", text)]


def test_graph_attention_finds_communities(tmp_path):
    community = torch.arange(300) // 20
    linked = (community[:, None] == community) & (torch.rand(300, 300) < 0.2)
    sparsa.io.write(tmp_path / "graph.mtx", sparsa.SparseCSRTensor.from_dense(linked.float()))
    text = printed_by("graph_attention.py", tmp_path / "graph.mtx", "--steps", 20)
    assert numbers_after("AUC", text)[-1] > 0.9
    assert numbers_after("loss", text)[-1] < numbers_after("loss", text)[0]


def test_mixture_of_experts_learns():
    first, last = numbers_after("loss", printed_by("mixture_of_experts.py", "--steps", 20))
    assert last < first / 2


def test_polynomial_roots_and_their_gradients():
    text = printed_by("polynomial_roots.py", "--count", 1000)
    assert numbers_after("root:", text)[0] < 1e-10 and numbers_after("gradient:", text)[0] < 1e-8


def test_video_attention_matches_a_dense_mask():
    text = printed_by("video_attention.py", "--grid", 6, 12, 24, "--tile", 1, 2, 8, "--text", 5)
    assert numbers_after("error", text)[0] < 2e-2 and numbers_after("density", text)[0] < 0.3


def test_paged_generation_matches_dense_attention():
    assert numbers_after("error", printed_by("paged_generation.py", "--prompts", 90, 3, "--keep", 3))[0] < 1e-5


def test_block_selection_learns_to_copy():
    text = printed_by("block_selection.py", "--steps", 100)
    assert numbers_after("loss", text)[-1] < 1 and numbers_after("error", text)[0] < 1e-4


def test_context_parallel():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    assert printed_by("context_parallel.py", "--tokens", 1500, launcher=launcher).count("match one process") == 2


@pytest.mark.pretrained
def test_sinks_rescue_a_window():
    text = printed_by("window_with_sinks.py", "--length", 96, "--window", 16, "--sequences", 1)
    stock, causal, window, sinks = (numbers_after(x, text)[0] for x in ("stock", "causal", "of 16", "sinks"))
    assert causal == pytest.approx(stock, rel=1e-3) and sinks < window


@pytest.mark.pretrained
def test_a_pruned_model_recovers_and_reloads():
    text = printed_by("prune_language_model.py", "--length", 32, "--steps", 2, "--sequences", 1)
    pruned, tuned, reloaded = (numbers_after(stage, text)[0] for stage in ("pruned", "fine-tuned", "reloaded"))
    assert reloaded == tuned < pruned
