"""The flags that `apply` shares with the commands that work like it."""

from __future__ import annotations

import argparse
import dataclasses

from rewriter.pipeline.options import Options


def add_rules_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rules", metavar="PATH", action="append", help="a .rules file or a folder of them")


def add_apply_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "P is a tensor's name or a glob. Flags that take P or PATH may be repeated."
    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX file")
    add("--loss", metavar="NAME", help="the tensor at which the gradient starts")
    add("--loss-fn", metavar="KIND", help="add a loss: mse, l1, bce, bce_with_logits, cross_entropy, or your own")
    add("--prediction", metavar="NAME", action="append", help="the tensor that --loss-fn is applied to")
    add("--wrt", metavar="P", action="append", help="differentiate with respect to these (default: the weights)")
    add("--freeze", metavar="P", action="append", help="take these out of that set")
    add("--stop", metavar="P", action="append", help="let no gradient flow back through these tensors")
    add_rules_flag(parser)
    add("--mode", choices=("train", "eval"), help="switch BatchNormalization and Dropout (default: as written)")
    add("--no-grad", action="store_true", help="only rewrite the forward graph with your rules")
    add("--jvp", action="store_true", help="forward mode: tangents in, tangents out")


def options_of(parsed: argparse.Namespace) -> Options:
    return Options.of(**{field.name: getattr(parsed, field.name, None) for field in dataclasses.fields(Options)})
