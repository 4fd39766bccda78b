"""`rewriter verify`: a numerical check of one model's gradients."""
