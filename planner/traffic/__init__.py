"""Measures a model's id traffic and predicts what it does to FBGEMM's caches."""
