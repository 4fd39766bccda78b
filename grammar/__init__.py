"""The grammar of `.rules` files, shipped as `rewriter.grammar`."""
