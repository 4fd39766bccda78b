"""`rewriter show`."""

from __future__ import annotations

import argparse
from typing import Any

from rewriter.cli.flags import add_rules_flag, library_of


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "show", help="print a rule and the onnxscript function that it compiles to"
    )
    parser.add_argument("name", metavar="RULE|OP", help="a rule's name, or an operator for all its rules")
    add_rules_flag(parser)
    return parser


def run(parsed: argparse.Namespace) -> None:
    from rewriter.tools.showing import show

    print(show(parsed.name, library_of(parsed)))
