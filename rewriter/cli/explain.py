"""`rewriter explain`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from rewriter.cli.flags import add_apply_flags, add_optimizer_flags, options_of


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        "explain", help="say which rules fire, and where the gradient flows"
    )
    add_apply_flags(parser)
    add_optimizer_flags(parser)
    add = parser.add_argument_group("questions").add_argument
    add("--node", metavar="P", action="append", help="which rules fired at these nodes, and why others did not")
    add("--rule", metavar="NAME", action="append", help="where this rule fired, and why not elsewhere or at --node")
    add("--tensor", metavar="P", action="append", help="by which path these get a gradient, or why they get none")
    add("--html", metavar="FILE", help="write one page that draws the graph and the gradient's flow")
    add("--all", action="store_true", help="do not shorten long lists")
    return parser


def run(parsed: argparse.Namespace) -> None:
    from rewriter.base import files
    from rewriter.io import saving
    from rewriter.lang import given
    from rewriter.tools import drawing, explanation

    options, wants_page = options_of(parsed), parsed.html is not None
    if wants_page:
        files.check_writable(parsed.html, [parsed.model, *given.paths(options.rules)])
    questions = explanation.Questions(parsed.node or (), parsed.rule or (), parsed.tensor or (), wants_page)
    found = explanation.explain(parsed.model, options, questions)
    if parsed.node or parsed.rule or parsed.tensor or not wants_page:
        print(explanation.as_text(found, parsed.all))
    if wants_page:
        files.check_writable(parsed.html, saving.sources(found.job.program.model))  # its data files are known only now
        with files.atomic_write(parsed.html) as stream:
            stream.write(drawing.page(found, Path(parsed.model).name).encode())
        print(f"wrote {parsed.html}" + "; it shows why apply would fail" * bool(found.problem))
