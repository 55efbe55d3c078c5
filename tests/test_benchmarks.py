"""The suite of whole jobs runs at toy sizes, and notices a wrong result."""

import pytest
import torch

import sparsa
from benchmarks import generation, jobs, matrices, scores, serving
from benchmarks.harness import Options


def rows(*only):
    return list(jobs.run(Options(torch.device("cpu"), only, toy=True)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_every_job_runs(monkeypatch):
    monkeypatch.setattr(jobs, "_ROUNDS", 1)
    measured = rows("(?!.*(check=False|segments|long|batch 16)).*")
    assert len(measured) > 10 and not [str(row) for row in measured if "failed" in row.extra]


def test_a_wrong_result_fails_its_row_alone(monkeypatch):
    attention = sparsa.attention
    monkeypatch.setattr(sparsa, "attention", lambda q, k, v, mask: attention(q, k, v))
    unmasked, window = rows("decoding", "decoding, window")
    assert "failed" not in unmasked.extra and "WrongResult" in window.extra["failed"]


def test_score_functions_are_checked(monkeypatch):
    options = Options(torch.device("cpu"), (r"score gate f\+b",), toy=True)
    monkeypatch.setattr(scores, "compare", lambda case, *_: scores.Row(case, 1.0))
    monkeypatch.setattr(scores, "time_calls", lambda *_: {"plain": 1.0})
    assert len(list(scores.run(options))) == 1
    attention = sparsa.attention
    monkeypatch.setattr(sparsa, "attention", lambda *args, **kwargs: attention(*args, **kwargs) * 1.01)
    with pytest.raises(AssertionError, match="off by"):
        list(scores.run(options))


@pytest.mark.parametrize("case", ["pages, a tenth chosen", r"own blocks, 16384, 32 over 2, f\+b"])
def test_serving_is_checked(monkeypatch, case):
    options = Options(torch.device("cpu"), (case,), toy=True)
    monkeypatch.setattr(serving, "compare", lambda case, *_: serving.Row(case, 1.0))
    assert len(list(serving.run(options))) == 1
    attention = sparsa.attention
    monkeypatch.setattr(sparsa, "attention", lambda *args, **kwargs: attention(*args, **kwargs) * 1.01)
    with pytest.raises(AssertionError, match="relative error"):
        list(serving.run(options))


def test_generation_is_checked(monkeypatch):
    monkeypatch.setattr(generation, "_ROUNDS", 1)
    monkeypatch.setattr(generation, "_NEW_TOKENS", 3)
    assert len(list(generation.run(Options(torch.device("cpu"), toy=True)))) == 3
    monkeypatch.setattr("sparsa.hf.attention.attention", lambda *args, **kwargs: sparsa.attention(*args[:3]))
    with pytest.raises(AssertionError, match="off by"):
        list(generation.run(Options(torch.device("cpu"), (".*padded.*",), toy=True)))


def test_matrices_are_checked_against_scipy(monkeypatch):
    options = Options(torch.device("cpu"), toy=True)
    monkeypatch.setattr(matrices, "compare", lambda case, *_: matrices.Row(case, 1.0))
    assert len(list(matrices.run(options))) == 12
    from_scipy = sparsa.from_scipy
    monkeypatch.setattr(sparsa, "from_scipy", lambda m: from_scipy(m * (1 + 1e-9)))
    with pytest.raises(AssertionError, match="off by"):
        list(matrices.run(options))
