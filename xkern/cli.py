"""The `xkern` command."""

import argparse
from collections.abc import Sequence

import xkern


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="xkern", description=xkern.__doc__)
    parser.add_argument("--version", action="version", version=xkern.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="run every op from each installed framework and compare it with fp64")
    parser.parse_args(arguments)
    from xkern.check.report import check

    return check()
