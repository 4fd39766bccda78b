"""`rewriter compile`."""

from __future__ import annotations

import argparse
from typing import Any


def add_parser(commands: Any) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser("compile", help="write rules as onnxscript functions")
    add = parser.add_argument
    add("rules", metavar="RULES", nargs="+", help="a .rules file, a folder of them, or the name of a rule pack")
    add("-o", "--output", metavar="OUT", required=True, help="the Python module to write")
    add("--model", metavar="MODEL", help="specialise the rules that need shapes or attributes to this model's nodes")
    return parser


def run(parsed: argparse.Namespace) -> None:
    from rewriter.base import files
    from rewriter.base.diagnostics import counted
    from rewriter.lang.files import holds_rules, read_sources
    from rewriter.tools.compiling import compile_rules
    from rewriter.tools.printing import escaped

    sources = [source.path for source in read_sources(path for path in parsed.rules if holds_rules(path))]
    files.check_writable(parsed.output, [*sources, *filter(None, [parsed.model])])
    module = compile_rules(parsed.rules, parsed.model)
    with files.atomic_write(parsed.output) as stream:
        stream.write(module.source().encode())
    for function in module.functions:
        definition = function.definition
        if function.name != function.rule.name:
            print(f"{'named:':14}{function.name} is rule {function.rule.name}, for {definition.subject}")
        limits = {
            "specialised:": "; ".join(definition.conditions),
            "left out:": ", ".join(definition.left_out),
            "required:": ", ".join(definition.required),
        }
        for label, text in () if definition.without else limits.items():
            if text:
                print(f"{label:14}{function.name}: {text}")
    if module.not_in_model:
        print(f"{'not in model:':14}{', '.join(module.not_in_model)} (no node fits, so --model had no effect)")
    for name, reason in module.left_out.items():
        print(f"{'no function:':14}{name}: {escaped(reason)}")
    generic = sum(function.definition.is_generic for function in module.functions)
    print(
        f"{'wrote:':14}{parsed.output} ({counted(len(module.functions), 'function')}, {generic} of them for any shape)"
    )
    if generic < len(module.functions) and not parsed.model:
        print(f"{'note:':14}the others are specialised to examples; give --model for the nodes of your model")
