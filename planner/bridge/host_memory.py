"""How much host memory this process and its fellow ranks may use."""

import os
from collections.abc import Iterator
from pathlib import Path

# By the controllers in /proc/self/cgroup: the folder under /sys/fs/cgroup and the limit's file. Version 2 names none.
_LIMIT_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def read_host_memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the limit of a container or batch job if that is less."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_read_cgroup_limits(root)])


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """Of the process's own group and all above it. A container sees its own group as the top one."""
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for directory, name in (
            _LIMIT_FILES[controller] for controller in controllers.split(",") if controller in _LIMIT_FILES
        ):
            cgroup_path = Path(group.lstrip("/"))
            for path in (cgroup_path, *cgroup_path.parents):
                if (limit := _read_text(root / "sys/fs/cgroup" / directory / path / name).strip()).isdigit():
                    yield int(limit)


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
