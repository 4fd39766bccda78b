"""Blocks that add losses and other nodes to a model."""

from rewriter.compat.onnxblock import blocks, loss, optim
from rewriter.compat.onnxblock.blocks import Block
from rewriter.compat.onnxblock.checkpoint_utils import load_checkpoint_to_model, save_checkpoint
from rewriter.compat.onnxblock.model_accessor import base, custom_op_library, empty_base
from rewriter.compat.onnxblock.onnxblock import ForwardBlock, TrainingBlock

__all__ = [
    "Block",
    "ForwardBlock",
    "TrainingBlock",
    "base",
    "blocks",
    "custom_op_library",
    "empty_base",
    "load_checkpoint_to_model",
    "loss",
    "optim",
    "save_checkpoint",
]
