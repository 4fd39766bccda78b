"""`rewriter new`."""

from __future__ import annotations

import argparse
import os
from typing import Any

from rewriter.base.diagnostics import FileError
from rewriter.cli.flags import add_rules_flag, library_of


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser("new", help="write a starting rule for an operator")
    add = parser.add_argument
    add("operator", metavar="OP", help="such as Softsign or com.acme::Cube")
    add("--model", metavar="MODEL", help="take inputs, attributes and an example from this model's node")
    add("--node", metavar="NAME", help="which node of --model (default: the first with this operator)")
    add("-o", "--output", metavar="FILE", help="a new .rules file to write (default: print it)")
    add_rules_flag(parser)
    return parser


def run(parsed: argparse.Namespace) -> None:
    from rewriter.base.files import atomic_write
    from rewriter.tools.scaffold import starting_file

    if parsed.output is not None and os.path.isfile(parsed.output):
        raise FileError(f"{parsed.output} exists, and is never overwritten; choose another name, or leave out -o")
    text = starting_file(parsed.operator, library_of(parsed), parsed.model, parsed.node)
    if parsed.output is None:
        print(text, end="")
        return
    with atomic_write(parsed.output) as stream:
        stream.write(text.encode())
    print(f"wrote {parsed.output}; fill in its formulas, then run `rewriter check` on it")
