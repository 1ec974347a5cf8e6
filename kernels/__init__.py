"""Runs on one device, with no process group. Importing this package alone does not import torch."""
