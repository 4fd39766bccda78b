"""Transforms of whole graphs, such as differentiation. They hold no formula: those are rules."""
