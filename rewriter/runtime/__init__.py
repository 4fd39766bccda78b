"""Running models and single nodes, as they are or in float64."""
