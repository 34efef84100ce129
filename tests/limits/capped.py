"""Runs a command under a cap on memory and time, and tells what it took.

A small process stands between the caller and the command, since Linux counts the peak memory of whoever
starts a program as that program's own. It watches resident memory: a limit on address space would mostly
count the untouched stacks of threads.
"""

import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    status: int
    out: str
    err: str
    cpu_s: float
    peak_mb: float


def run_capped(*arguments, memory_mb, cpu_s=60):
    """`splitwire ARGUMENTS`. Raises AssertionError if it passes a cap, or ends in a traceback."""
    command = [sys.executable, "-m", "splitwire", *map(str, arguments)]
    watched = subprocess.run(
        [sys.executable, "-I", __file__, str(memory_mb), str(cpu_s), *command],
        capture_output=True,
        text=True,
        check=True,
    )
    err, _, usage = watched.stderr.rpartition("\n")
    run = Run(out=watched.stdout, err=err, **json.loads(usage))
    assert run.peak_mb <= memory_mb, f"{arguments[0]} took over {memory_mb} MB: {run.peak_mb:.0f}\n{err}"
    assert run.status >= 0, f"{arguments[0]} got signal {-run.status} after {run.cpu_s:.0f} s of CPU\n{err}"
    assert "Traceback" not in err, err
    return run


def _watch(memory_mb, cpu_s, command):
    child = subprocess.Popen(command)
    resource.prlimit(child.pid, resource.RLIMIT_CPU, (cpu_s, cpu_s))
    # A command that only waits uses no CPU.
    deadline = time.monotonic() + 10 * cpu_s
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        pages = int(Path(f"/proc/{child.pid}/statm").read_text().split()[1])
        if pages * resource.getpagesize() > memory_mb * 1e6 or time.monotonic() > deadline:
            os.kill(child.pid, 9)
        time.sleep(0.02)
    _, status, usage = ended
    child.returncode = os.waitstatus_to_exitcode(status)
    cpu_s, peak_mb = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    sys.stderr.write("\n" + json.dumps({"status": child.returncode, "cpu_s": cpu_s, "peak_mb": peak_mb}))


if __name__ == "__main__":
    _watch(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
