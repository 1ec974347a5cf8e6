"""Random models, and their comparison with plain torch."""
