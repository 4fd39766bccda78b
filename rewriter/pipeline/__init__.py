"""The stages of `apply`, from its options to the inputs and outputs of its result."""
