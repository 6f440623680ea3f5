"""What the process holds between rounds, which must not grow."""

import ctypes
import gc
import sys

import psutil
import trio

# Room for a link that is just closing, for caches and stale timers, and for the allocator.
_ALLOWED_GROWTH = {"tasks": 3, "descriptors": 3, "Python blocks": 10_000, "resident KiB": 10_000}


def measure():
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps freed pages, so the size would show the busiest moment so far
    process = psutil.Process()
    return {
        "tasks": _count_tasks(trio.lowlevel.current_root_task()),
        "descriptors": process.num_fds(),
        "Python blocks": sys.getallocatedblocks(),
        "resident KiB": process.memory_info().rss // 1024,
    }


def compare(early, late, report):
    for name, allowed in _ALLOWED_GROWTH.items():
        report.count("resources", name, "early", early[name])
        report.count("resources", name, "late", late[name])
        if late[name] > early[name] + allowed:
            report.violation("a resource grew", f"{name}: from {early[name]} to {late[name]}")


def _count_tasks(task):
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return 1 + sum(map(_count_tasks, children))
