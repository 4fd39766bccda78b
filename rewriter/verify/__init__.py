"""Numerical checks of rules and of whole models."""
