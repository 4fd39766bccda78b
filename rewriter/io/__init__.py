"""Loading and saving models and tensor files."""
