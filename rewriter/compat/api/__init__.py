"""Trains with an artifact folder, whether `generate_artifacts` or onnxruntime-training wrote it."""

from rewriter.compat.api.checkpoint_state import CheckpointState, Parameter
from rewriter.compat.api.module import Module
from rewriter.compat.api.optimizer import LinearLRScheduler, Optimizer

__all__ = ["CheckpointState", "LinearLRScheduler", "Module", "Optimizer", "Parameter"]
