"""`rewriter rules`."""

from __future__ import annotations

import argparse
from typing import Any

from rewriter.cli.flags import add_rules_flag, library_of


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser("rules", help="list operators and the rules that cover them")
    parser.add_argument("operators", metavar="OP", nargs="*", help="names or globs (default: all operators)")
    add_rules_flag(parser)
    parser.add_argument("--markdown", action="store_true", help="print a Markdown page")
    return parser


def run(parsed: argparse.Namespace) -> None:
    from rewriter.tools import catalog

    found = catalog.select(library_of(parsed), parsed.operators)
    print(catalog.as_markdown(found) if parsed.markdown else catalog.as_text(found))
