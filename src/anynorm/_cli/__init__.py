"""The command line. Each subcommand is a module with `run`, and `add_arguments` if it has any."""

import argparse
import io
import sys
from collections.abc import Sequence

from . import bench, cache, export, info


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="anynorm", description="Normalization kernels.")
    commands = parser.add_subparsers(required=True, metavar="command")
    modules = {"info": info, "bench": bench, "export": export, "cache": cache}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # On Windows, a pipe's own encoding lacks "≥".
    arguments.run(arguments)
