"""The cores and RAM that this process may use: the machine's, or less inside a container."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")
# For cgroup v2 and v1, these name the limit's file, the usage's file, and the prefix of the counters in memory.stat.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def usable_cores(root: Path = _ROOT) -> int:
    """Returns the number of cores that this process may use.

    A fractional CPU quota is rounded down, because one throttled thread would hold up all the others.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                cores = min(cores, int(quota) // int(period))
    return max(1, cores)


def total_ram_bytes(root: Path = _ROOT) -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits(root))])


def available_ram_bytes(root: Path = _ROOT) -> int:
    """Returns the RAM that can be allocated now without swapping. The page cache counts, since Linux gives it up."""
    left_in_groups = (max(0, limit - used) for limit, used in _memory_limits(root))
    return min([psutil.virtual_memory().available, *left_in_groups])


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yields each cgroup memory limit that applies to this process, with the bytes in use under it."""
    for group in _control_groups(root, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            match _words(group / limit_file) + (_words(group / usage_file) or ["0"]):
                case [limit, usage] if limit.isdigit():
                    words = _words(group / "memory.stat")
                    counters = dict(zip(words[::2], words[1::2], strict=False))
                    cached = sum(int(counters.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                    yield int(limit), max(0, int(usage) - cached)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors. In a container, often only the top one exists."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
