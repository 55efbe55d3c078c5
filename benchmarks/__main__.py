"""Runs benchmark suites and prints a Markdown table."""

import argparse
import dataclasses
import importlib
import importlib.metadata
import json
import platform
from pathlib import Path

import torch

import sparsa
from benchmarks.harness import Options


def suite_names() -> list[str]:
    modules = Path(__file__).parent.glob("[a-z]*.py")
    return sorted(module.stem for module in modules if "\ndef run(" in module.read_text())


def describe(device: torch.device) -> dict[str, str]:
    versions = {"sparsa": sparsa.__version__, "torch": str(torch.__version__)}
    if device.type == "cuda":
        return {
            "device": torch.cuda.get_device_name(device),
            **versions,
            "triton": importlib.metadata.version("triton"),
        }
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return {"device": name, "threads": str(torch.get_num_threads()), **versions}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=suite_names())
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", action="append", default=[], help="a regular expression for whole case names")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--data", type=Path, help="a folder of public data, for the rows that read real inputs")
    parser.add_argument("--threads", type=int, help="CPU threads; by default, PyTorch's choice")
    parser.add_argument("--toy", action="store_true", help="run the jobs at small sizes, to test the suite itself")
    arguments = parser.parse_args()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    options = Options(torch.device(arguments.device), tuple(arguments.only), arguments.data, arguments.toy)
    machine, rows = describe(options.device), []
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    print("\n| Case | sparsa | Peers | Against the best | Target | Notes |\n|---|---|---|---|---|---|")
    for suite in arguments.suites:
        torch.manual_seed(0)
        for row in importlib.import_module(f"benchmarks.{suite}").run(options):
            print(row, flush=True)
            rows.append({"suite": suite, **dataclasses.asdict(row), "ratio": row.ratio})
            if arguments.json:
                arguments.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1))


if __name__ == "__main__":
    main()
