"""`rewriter check`: numerical proofs of rules."""
