"""The modelled time of a collective. It is independent of the planner's cost model."""

import numpy as np

LINKS = "nvlink", "network"
NETWORK_LATENCY_SECONDS = 30e-6
NETWORK_BYTES_PER_SECOND = 45e9  # One 400 Gb/s adapter for each GPU.

# Microseconds on 8 H100s, by bytes per rank: nccl-tests runs published in NVIDIA's aiconfigurator (Apache-2.0).
_NVLINK_BYTES = [512 * 4**power for power in range(11)]
_NVLINK_MICROSECONDS = {
    "all_to_all": [7.44, 16.59, 7.53, 16.96, 9.74, 14.85, 18.58, 41.36, 124.9, 402.42, 1490.42],
    "all_gather": [10.14, 10.75, 10.62, 13.05, 13.6, 15.39, 22.18, 44.86, 125.46, 392.82, 1401.5],
    "reduce_scatter": [10.24, 10.26, 10.49, 11.46, 12.02, 12.33, 17.9, 43.82, 111.29, 382.18, 1399.36],
    "all_reduce": [15.59, 15.68, 15.96, 18.44, 19.0, 20.13, 38.18, 78.91, 199.8, 578.74, 2111.06],
}


def estimate_link_seconds(link: str, operation: str, byte_count: int) -> float:
    if link == "nvlink":
        microseconds = np.interp(byte_count, _NVLINK_BYTES, _NVLINK_MICROSECONDS[operation])
        return float(microseconds) / 1e6 * max(1.0, byte_count / _NVLINK_BYTES[-1])
    return NETWORK_LATENCY_SECONDS + byte_count * (2 if operation == "all_reduce" else 1) / NETWORK_BYTES_PER_SECOND
