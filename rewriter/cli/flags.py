"""The flags that `apply` shares with the commands that work like it."""

from __future__ import annotations

import argparse
import dataclasses
import os
from typing import Any

from rewriter.pipeline.options import Options


def add_rules_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rules", metavar="PATH", action="append", help="a .rules file or a folder of them")


def add_apply_flags(parser: argparse.ArgumentParser, other_kinds: bool = True) -> None:
    """Without `other_kinds`, the flags that replace the gradient by something else are left out."""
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
    if other_kinds:
        add("--no-grad", action="store_true", help="only rewrite the forward graph with your rules")
        add("--jvp", action="store_true", help="forward mode: tangents in, tangents out")
    add("--recompute", action="store_true", help="compute most activations again in the backward pass, to save memory")
    add("--lora", metavar="P", action="append", help="train adapters for these weights or nodes, and freeze the rest")
    add("--rank", metavar="R", help="the rank of the adapters (default: 8)")
    add("--seed", metavar="N", help="the seed of all that is random (default: 0)")
    add = parser.add_argument_group("settings of --loss-fn").add_argument
    add("--class-weights", metavar="W,W,...", help="cross_entropy: a weight for each class")
    add("--ignore-index", metavar="N", help="cross_entropy: the label that adds nothing (default: -100)")
    add("--label-smoothing", metavar="S", help="cross_entropy: the share that is spread over all classes")
    add("--class-axis", metavar="N", help="cross_entropy: the axis of the classes (default: last; 1 from rank 4)")
    add("--pos-weight", metavar="W[,W...]", help="bce, bce_with_logits: the weight of positive labels")


def add_optimizer_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a whole training step (the defaults are PyTorch's)").add_argument
    add("--optimizer", metavar="KIND", help="sgd, momentum, adam, adamw, adagrad, or your own")
    add("--lr", metavar="R", help="the learning rate")
    add("--betas", metavar="B1,B2", help="adam, adamw: the decay of the two moments")
    add("--epsilon", metavar="E", help="adam, adamw, adagrad: what is added to the denominator")
    add("--momentum", metavar="M", help="sgd, momentum: the decay of the velocity")
    add("--weight-decay", metavar="D", help="an L2 penalty; for adamw, a decay of its own")
    add("--clip-norm", metavar="N", help="scale the gradients down to this global norm")


def keywords_of(parsed: argparse.Namespace) -> dict[str, Any]:
    """The options that were given."""
    found = {field.name: getattr(parsed, field.name, None) for field in dataclasses.fields(Options)}
    return {key: value for key, value in found.items() if value is not None and value is not False}


def options_of(parsed: argparse.Namespace) -> Options:
    return Options.of(**keywords_of(parsed))


def beside(path: str, suffix: str) -> str:
    """The default name of a file that is made from the one at `path`."""
    return os.path.splitext(path.rstrip("/" + os.sep))[0] + suffix
