"""A model while it is rewritten: schemas, facts, symbolic sizes, inference and the builder."""
