"""Times this machine, fits the cost model to it, and checks plans against it."""
