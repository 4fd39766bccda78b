"""What the commands that look at models and rules find out. None of it changes a model."""
