"""What the fork server imports once, so that each rank starts several seconds sooner."""

from numba.core.registry import cpu_target

import shardwright.planner.api
import shardwright.sharders  # noqa: F401

cpu_target.target_context.refresh()  # numba does this before it loads its first cached function.
