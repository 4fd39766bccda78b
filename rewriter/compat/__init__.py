"""The API of onnxruntime-training 1.19.2: write `rewriter.compat` where a program says `onnxruntime.training`."""

from rewriter.compat import api, artifacts, onnxblock

__all__ = ["api", "artifacts", "onnxblock"]
