"""The built-in cost model: time and memory of shards, many at once."""
