"""Data sets: arrays and tables, and the check of a batch."""
