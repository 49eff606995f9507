"""The command line. Each subcommand is a module with a `run`."""

import argparse
from collections.abc import Sequence

from . import info


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="anynorm", description="Normalization kernels.")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help=info.__doc__).set_defaults(run=info.run)
    arguments = parser.parse_args(argv)
    arguments.run(arguments)
