"""How hot loops are compiled: by numba on CPU, and by Triton on a GPU."""
