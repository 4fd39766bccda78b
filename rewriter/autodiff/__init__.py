"""Differentiation. It holds no formula: those are rules."""
