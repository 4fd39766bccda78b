"""What the tensors of a file are: weights, statistics, ties and former names."""
