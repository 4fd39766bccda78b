"""Choosing and firing rules, up to a fixed point."""
