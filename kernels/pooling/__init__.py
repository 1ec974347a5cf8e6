"""Assembles outputs from the owners' replies, and sums the outputs' gradients by reply."""
