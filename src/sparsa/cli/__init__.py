"""The `sparsa` command. Each subcommand is a module with `add_arguments(parser)` and `run(options) -> exit status`."""

import argparse
from collections.abc import Sequence

import sparsa
from sparsa.cli import cache, demo, info

__all__ = ["main"]

_COMMANDS = {"demo": demo, "info": info, "cache": cache}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="sparsa", description=sparsa.__doc__)
    parser.add_argument("--version", action="version", version=f"sparsa {sparsa.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    options = parser.parse_args(arguments)
    status: int = _COMMANDS[options.command].run(options)
    return status
