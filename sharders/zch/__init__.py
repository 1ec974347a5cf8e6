"""Sharders for managed-collision (ZCH) collections."""
