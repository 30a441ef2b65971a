"""Tracers to time a program under. Each is attached for just the length of its block."""

import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .process import Command, Process
from .section import Failure, Section, expect
from .utpx import TRACER, attached

# For the daemon to find a process that was running before it.
DAEMON_SETTLES = 1.0


@dataclass
class Count:
    """Set when the block ends."""

    launches: int = 0


@contextmanager
def utpx_trace(section: Section, pid: int) -> Iterator[Count]:
    count = Count()
    with attached(section, pid) as tracer:
        yield count
        tracer.interrupt()
        count.launches = tracer.finish().succeeded().traced()["launches"]


@contextmanager
def bpftrace(section: Section, pid: int, library: Path) -> Iterator[Count]:
    script = (
        f'uprobe:{library}:cuLaunchKernel {{ @n = count(); }} i:ms:200 {{ printf("ready\\n"); }}'
    )
    count = Count()
    with Process(section, ["bpftrace", "-B", "none", "-p", str(pid), "-e", script]) as tracer:
        tracer.wait_until(lambda: "ready" in tracer.read("stdout"))
        yield count
        tracer.interrupt()
        found = re.search(r"@n: (\d+)", tracer.finish().succeeded().stdout)
        count.launches = int(found[1]) if found else 0


@contextmanager
def daemon(section: Section, cgroup: Path) -> Iterator[None]:
    options: Command = ["--cgroup", cgroup, "--state", "state", "--listen", "127.0.0.1:0"]
    with Process(section, [TRACER, "daemon", *options]) as running:
        running.wait_until(lambda: "listening on" in running.read("stderr"))
        time.sleep(DAEMON_SETTLES)
        yield
        os.kill(running.pid, signal.SIGTERM)
        running.finish().succeeded()


@contextmanager
def own_cgroup() -> Iterator[Path]:
    """A new cgroup, so that the daemon sees no process but the benchmark's."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    roots = [Path(mount[1]) for mount in mounts if mount[2] == "cgroup2"]
    expect(bool(roots), "cgroup v2 is not mounted")
    directory = roots[0] / f"utpx-bench-{os.getpid()}"
    try:
        directory.mkdir()
    except OSError as error:
        raise Failure(f"cannot make {directory}: {error.strerror}") from error
    try:
        yield directory
    finally:
        # A process that was killed takes a moment to leave.
        deadline = time.monotonic() + 10
        while (directory / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.05)
        directory.rmdir()
