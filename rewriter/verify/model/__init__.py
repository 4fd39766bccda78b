"""`rewriter verify`: checks the gradients of a whole model, and finds the node at which they go wrong."""
