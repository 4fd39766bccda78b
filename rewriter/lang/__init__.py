"""The rule language: from the text of `.rules` files to rule sets."""
