import os
import subprocess
import sys

import pytest
import torch

import sparsa
from sparsa.cli import main


@pytest.mark.parametrize("tokens", [1, 300])
def test_demo_checks_and_times_attention(device, tokens, capsys):
    assert main(["demo", "--device", device.type, "--tokens", str(tokens)]) == 0
    printed = capsys.readouterr().out
    assert f"Mask(shape=({tokens}, {tokens})" in printed
    assert "Speed-up: " in printed
    assert "match dense attention" in printed


def test_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(sparsa.masks, "documents", lambda lengths, **_: sparsa.masks.causal(sum(lengths)))
    assert main(["demo", "--device", "cpu", "--tokens", "64"]) == 1
    assert "DIFFER" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [[], ["nothing"], ["demo", "--tokens", "0"], ["demo", "--device", "tpu"]])
def test_bad_arguments_print_the_usage(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    assert "usage: sparsa" in capsys.readouterr().err


def test_info_shows_versions_back_ends_and_the_cache(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path))
    sparsa.runtime.build.cache.write("cpp", sparsa.runtime.build.cache.make_key("probe"), bytes(200_000))
    assert main(["info"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line.startswith("  "))
    assert rows["sparsa"] == sparsa.__version__
    assert rows["cpu"].startswith("available")
    assert rows["triton"].startswith("available" if torch.cuda.is_available() else "unavailable")
    assert rows["directory"] == str(tmp_path)
    assert rows["entries"].endswith("(0.2 MB)")


def test_info_runs_as_a_module_without_a_compiler(tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "no-compiler"), "SPARSA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "sparsa", "info"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "unavailable: sparsa has no working C++ compiler" in done.stdout
