"""Builds what a plan would run on a rank, and times it."""
