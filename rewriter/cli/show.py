"""`rewriter show`."""

from __future__ import annotations

import argparse
from typing import Any

from rewriter.cli.flags import add_rules_flag


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "show", help="print a rule and the onnxscript function that it compiles to"
    )
    parser.add_argument("name", metavar="RULE|OP", help="a rule's name, or an operator for all its rules")
    add_rules_flag(parser)
    return parser


def run(parsed: argparse.Namespace) -> None:
    from rewriter.lang.files import read_sources
    from rewriter.lang.library import Library
    from rewriter.tools.showing import show

    print(show(parsed.name, Library(read_sources(parsed.rules or ()))))
