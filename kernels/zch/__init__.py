"""Table-batched ZCH, and its primitives for each device."""
