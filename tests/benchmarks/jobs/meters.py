"""What a worker measures about itself."""

import resource
import sys
import time
from pathlib import Path


class Stopwatch:
    def __init__(self):
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def read(self, count):
        """`count` things were done since the start. The CPU time is user plus system."""
        wall, cpu = time.perf_counter() - self._wall, time.process_time() - self._cpu
        return {"count": count, "rate": count / wall, "cpu": cpu / count}


def percentiles(samples):
    ordered = sorted(samples)
    return {
        "p50": ordered[len(ordered) // 2],
        "p99": ordered[len(ordered) * 99 // 100],
        "max": ordered[-1],
    }


def peak_memory():
    """The most bytes that this process has had resident."""
    if sys.platform == "linux":  # where ru_maxrss starts at the parent's
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
