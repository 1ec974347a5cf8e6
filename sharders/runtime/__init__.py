"""Runs a sharded collection. Ranks send requests to the owners of rows, and assemble outputs from the replies."""
