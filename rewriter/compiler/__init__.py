"""From syntax trees to matchers and onnxscript trace functions."""
