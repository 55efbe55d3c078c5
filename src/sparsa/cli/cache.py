"""List, clear, export or import what the cache holds."""

import argparse
import datetime
import sys
from pathlib import Path

from sparsa.io.files import replacing
from sparsa.runtime.build import cache
from sparsa.runtime.tuning import choices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="show every entry, the last used first")
    clear = actions.add_parser("clear", help="remove every entry")
    clear.add_argument("--tuning", action="store_true", help="remove only the tuned choices")
    actions.add_parser("export", help="write the tuned choices to a file").add_argument("file", type=Path)
    actions.add_parser("import", help="add the tuned choices of a file").add_argument("file", type=Path)


def run(options: argparse.Namespace) -> int:
    try:
        {"list": _list, "clear": _clear, "export": _export, "import": _import}[options.action](options)
    except (OSError, ValueError) as error:
        print(f"sparsa cache {options.action} {getattr(options, 'file', '')}: {error}", file=sys.stderr)
        return 1
    return 0


def _list(options: argparse.Namespace) -> None:
    entries = cache.entries()
    for entry in reversed(entries):
        choice = choices.read(entry.key, touch=False) if entry.kind == choices.KIND else None
        what = f"{choice.operation} {choice.problem} on {choice.device}: {choice.winner}" if choice else entry.key
        print(f"{datetime.datetime.fromtimestamp(entry.used):%Y-%m-%d %H:%M}  {entry.size:>9}  {entry.kind:<7} {what}")
    print(f"{len(entries)} entries, {sum(entry.size for entry in entries) / 1e6:.1f} MB, in {cache.directory()}")


def _clear(options: argparse.Namespace) -> None:
    doomed = [entry for entry in cache.entries() if entry.kind == choices.KIND or not options.tuning]
    for entry in doomed:
        entry.path.unlink(missing_ok=True)
    print(f"Removed {len(doomed)} entries from {cache.directory()}")


def _export(options: argparse.Namespace) -> None:
    stored = choices.stored()
    with replacing(options.file) as file:
        file.write(choices.encode(stored))
    print(f"Wrote {len(stored)} tuned choices to {options.file}")


def _import(options: argparse.Namespace) -> None:
    given = choices.decode(options.file.read_bytes())
    if not all(map(choices.write, given)):
        raise OSError(f"cannot write to the cache in {cache.directory()}")
    print(f"Added {len(given)} tuned choices to {cache.directory()}")
