"""Trains a model on onnxruntime: the trainer, its data, its checkpoints, and export."""
