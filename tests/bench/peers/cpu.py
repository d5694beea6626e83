"""Reads how much CPU processes have used."""

import time


def cpu_seconds(*pids: int) -> float:
    """User and system time of all their threads. /proc would round it to ticks of 10 ms."""
    # The clock that clock_getcpuclockid would give, which Python lacks.
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
