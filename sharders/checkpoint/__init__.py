"""Saves a model, and loads it under any plan."""
