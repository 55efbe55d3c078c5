"""The tuner, on a kernel whose candidates' times and faults the test sets, and then on the real ones."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import sparsa
from sparsa.cli import main
from sparsa.runtime.build import cache
from sparsa.runtime.plan import Planned, step
from sparsa.runtime.tuning import choices, pool, trial
from sparsa.runtime.tuning.tuner import bucket, tuned
from tests.attention.checking import check
from tests.support.accuracy import assert_accurate
from tests.tensor.examples import example

pytestmark = pytest.mark.usefixtures("empty_store")


class Adder:
    """Adds into its output. The clock is the test's, so nothing here depends on the machine's speed."""

    def __init__(self, monkeypatch):
        self.costs, self.calls, self.addresses, self.now = (
            {"rule": 5, "a": 2, "b": 3, "wrong": 1, "broken": 1},
            [],
            set(),
            0,
        )
        monkeypatch.setattr(trial, "time", type("Clock", (), {"perf_counter": lambda: self.now}))
        others = {name: self.candidate(name) for name in self.costs if name != "rule"}
        self.kernel = Planned(
            tuned("add", self.candidate("rule"), lambda x, out: bucket(x.shape[0]), lambda *_: others, (1,))
        )

    def candidate(self, name):
        def run(x, out):
            if name == "broken":
                raise RuntimeError("out of shared memory")
            self.calls.append(name)
            self.addresses.add(x.data_ptr())
            self.now += self.costs[name]
            out += x * (1.01 if name == "wrong" else 1)

        return lambda x, out: step(run, x, out)

    def __call__(self, size=100_000):
        """The candidates that ran."""
        self.calls, out = [], torch.full((size,), 10.0)
        self.kernel(torch.ones(size), out)
        assert out.eq(11).all(), "the caller sees one addition"
        return self.calls


@pytest.fixture
def adder(monkeypatch):
    return Adder(monkeypatch)


def test_only_the_context_times_and_winners_are_kept(adder, empty_store, capsys):
    assert adder() == ["rule"]
    with sparsa.tune():
        assert adder()[-1] == "a" and len(adder.addresses) > 10
        assert adder(101_000) == ["a"]
    assert "5/5 a, 2.50x" in capsys.readouterr().err
    empty_store()
    assert adder() == ["a"] and adder(400_000) == ["rule"]


def test_a_forced_retune_reaches_the_next_process(adder, empty_store):
    with sparsa.tune():
        adder()
    adder.costs["b"] = 1
    with sparsa.tune():
        assert adder() == ["a"]
    with sparsa.tune(force=True):
        assert adder()[-1] == "b" and adder() == ["b"]
    empty_store()
    assert adder() == ["b"]


def test_a_gain_within_the_noise_keeps_the_rule(adder):
    adder.costs |= {"a": 4.9, "b": 6}
    with sparsa.tune():
        assert adder()[-1] == "rule"


def test_the_pool_outgrows_the_cache_within_free_memory(monkeypatch):
    x, cpu = torch.randn(50, 101)[1:, ::2].expand(3, -1, -1), torch.device("cpu")
    copies = pool.Pool((x, 5), cpu)
    assert copies.copies * 50 * 101 * 4 > pool.last_level_cache_bytes(cpu)
    copy, five = copies.next()
    assert (
        torch.equal(copy, x) and copy.stride() == x.stride() and copy.data_ptr() % 64 == x.data_ptr() % 64 and five == 5
    )
    monkeypatch.setattr(pool, "free_bytes", lambda device: 10**5)
    assert pool.Pool((x,), cpu).copies == 2


def test_the_switches(adder, empty_store, monkeypatch, caplog):
    with sparsa.tune():
        adder()
    for name in ("SPARSA_REQUIRE_TUNED", "SPARSA_LOG_TUNING"):
        monkeypatch.setenv(name, "1")
    empty_store()
    assert adder() == ["a"] and "a (tuned)" in caplog.text
    monkeypatch.setenv("SPARSA_CACHE_DISABLE", "1")
    empty_store()
    with pytest.raises(RuntimeError, match="no tuned choice"):
        adder()


def test_a_damaged_or_outdated_entry_is_a_miss(adder, empty_store):
    with sparsa.tune():
        adder()
    (choice,) = choices.stored()
    choices.write(choice._replace(winner="gone"))
    empty_store()
    assert adder() == ["rule"]
    choices.write(choice)
    path = next(entry.path for entry in cache.entries() if entry.kind == "tuning")
    path.write_bytes(path.read_bytes()[:-9])
    empty_store()
    assert adder() == ["rule"]


def test_old_entries_expire_by_last_use(monkeypatch):
    main(["cache", "clear"])
    monkeypatch.setenv("SPARSA_CACHE_MAX_MB", "0.0035")
    keys = [cache.make_key("entry", str(n)) for n in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.write("cpp", key, bytes(1000))
        os.utime(cache.entries()[-1].path, (age, age))
    folder = cache.entries()[0].path.parent
    for name in (".draft-killed", "notes.txt"):
        (folder / name).touch()
        os.utime(folder / name, (time.time() - 10**4,) * 2)
    cache.read("cpp", keys[0])
    cache.write("cpp", keys[3], bytes(1000))
    assert {path.name for path in folder.iterdir()} == {keys[0], keys[2], keys[3], "notes.txt"}


def test_the_cache_command(adder, empty_store, tmp_path, capsys):
    with sparsa.tune():
        adder()
    file = str(tmp_path / "tuned.json")
    assert main(["cache", "list"]) == main(["cache", "export", file]) == main(["cache", "clear"]) == 0
    assert "threads: a" in capsys.readouterr().out and not cache.entries()
    assert main(["cache", "import", file]) == 0
    empty_store()
    assert adder() == ["a"]
    Path(file).write_text(Path(file).read_text().replace('"winner"', '"loser"'))
    assert main(["cache", "import", file]) == 1 and "tuned.json: a choice needs" in capsys.readouterr().err


def test_the_first_format_opens():
    assert main(["cache", "import", str(Path(__file__).parents[1] / "fixtures" / "tuning_v1.json")]) == 0
    assert {choice.operation for choice in choices.stored()} == {"attention (cpu)"}


def test_processes_tune_the_same_keys_at_once():
    code = (
        "import os, torch, sparsa\n"
        "torch.set_num_threads(1); w = sparsa.SparseCSRTensor.from_dense(torch.eye(64)); x = torch.randn(64, 40)\n"
        "for _ in range(3): os.fork()\n"
        "with sparsa.tune(progress=False): print(torch.equal(w @ x, x), flush=True)\n"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).count("True") == 8
    assert len(choices.stored()) == 1


def test_every_real_candidate_agrees(target, caplog, monkeypatch):
    if target.backend not in ("cpu", "hopper"):
        pytest.skip("Hopper's candidates include the portable ones")
    monkeypatch.setattr(trial, "MARGIN", 0)
    dtype = target.dtypes[0 if target.backend == "cpu" else -1]
    with sparsa.tune(progress=False):
        check(*(torch.randn(1, 2, 300, 64).to(target.device, dtype) for _ in range(3)), sparsa.masks.causal(300))
        for size in (1, 32):
            s, dense, _ = example(size=(100, 72), block_size=size, device=target.device, dtype=dtype, grad=True)
            x = torch.randn(600, 72).to(target.device, dtype)
            out = sparsa.linear(x, s, x[:100, 0])
            assert_accurate(out, x.double() @ dense.double().T + x[:100, 0], x @ dense.T + x[:100, 0])
            out.sum().backward()
    assert "disagrees" not in caplog.text
    assert len(choices.stored()) == 6
