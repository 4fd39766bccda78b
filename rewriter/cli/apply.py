"""`rewriter apply`."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from rewriter.cli.flags import add_apply_flags, options_of


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser("apply", help="add gradients to a model")
    add_apply_flags(parser)
    parser.add_argument("-o", "--output", metavar="OUT", help="the file to write (default: MODEL.grad.onnx)")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    return parser


def run(parsed: argparse.Namespace) -> None:
    from rewriter import api

    result = api.run(parsed.model, options_of(parsed))
    output = parsed.output or str(Path(parsed.model).with_suffix(".grad.onnx"))
    result.save(output)
    report = result.report
    for warning in report.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if parsed.json:
        print(json.dumps({**report.to_dict(), "output": output}, indent=2))
    else:
        print(f"{report}\n{'wrote:':12}{output} ({report.nodes_before:,} nodes became {report.nodes_after:,})")
