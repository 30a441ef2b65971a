"""Injection into running programs, and at start-up.

No program here allocates managed memory before it has confirmed that the agent's hooks are active.
"""

import json
import random
import re
import statistics
import sys
import time

from . import process
from .build import NVCC, SOURCES
from .process import STATS, Command, Process
from .section import BUNDLE, Section, expect
from .utpx import LEGS, TRACER

BUSY_ROUNDS = 24
STARTS = 4
TRAINING_RUNS_BEFORE = 11
CASES = [
    ("capture_in_progress_stays_intact", "auto"),
    ("files_move_closed_blocks", "mprotect"),
    ("own_handler_gets_no_fault_of_a_mirror", "mprotect"),
]


def injector(leg: str, faults: str = "auto") -> Command:
    """The target appends its counters in its own directory."""
    stats = ["--stats-file", f"/proc/self/cwd/{STATS}"]
    return [TRACER, "inject", *LEGS[leg], "--fallback", "host", "--faults", faults, *stats]


def inject(section: Section, target: Process, leg: str, faults: str = "auto") -> int:
    """Returns the milliseconds that it took."""
    command = [*injector(leg, faults), "--pid", str(target.pid)]
    said = process.run(section, command).succeeded().stdout
    status = process.run(section, [TRACER, "inject", "--status", "--pid", str(target.pid)])
    expect(json.loads(status.succeeded().stdout)["hooked"], "the hooks are not in")
    return int(re.findall(r" in (\d+) ms", said)[0])


def compile_program(section: Section, name: str) -> None:
    nvcc = [NVCC, "-O2", "-std=c++20", "-arch=native", "-x", "cu"]
    sources = [SOURCES / f"inject/{name}.cpp", SOURCES / "shim/runtime.cu"]
    output = section.programs / f"inject-{name}"
    process.run(section, [*nvcc, *sources, "-ldl", "-lpthread", "-o", output], 120).succeeded()


def run_case(section: Section, case: str, leg: str, faults: str = "auto") -> int:
    with Process(section, [section.programs / "inject-late", case]) as target:
        target.wait_until(lambda: "ready" in target.read("stdout"))
        time.sleep(random.uniform(0, 0.05))
        took = inject(section, target, leg, faults)
        target.send_line()
        stats = target.finish().succeeded().stats()
    served = stats["mirrored"] > 0 and stats["native"] + stats["demoted"] == 0
    expect(served and stats["addressing"] == leg, f"the agent counted {stats}")
    return took


def running_programs(section: Section) -> None:
    times: list[int] = []
    legs = ["same", "rewrite"]
    busy = [("busy_on_device_memory", leg, "auto") for leg in legs] * (BUSY_ROUNDS // 2)
    others = [(case, leg, faults) for case, faults in CASES for leg in legs]

    def one(choice: tuple[str, str, str]) -> None:
        with section.check(" ".join(choice)):
            times.append(run_case(section, *choice))

    section.in_parallel(one, others + busy)
    if times:
        section.note(f"{len(times)} injections, median {statistics.median(times):.0f} ms")


def starts(section: Section) -> None:
    program = section.programs / "inject-start"
    with Process(section, [*injector("same"), "--starts-of", program]) as watcher:
        watcher.wait_until(lambda: "watching" in watcher.read("stderr"))
        for _ in range(STARTS):
            stats = process.run(section, ["env", "UTPX_CHOSEN=1", program]).succeeded().stats()
            expect(stats["mirrored"] == 1, f"the agent counted {stats}")
        watcher.finish().succeeded()


def training(section: Section) -> None:
    with Process(section, [sys.executable, BUNDLE / "repeat_training.py"], limit=90) as target:
        target.wait_until(lambda: target.read("stdout").count("\n") >= TRAINING_RUNS_BEFORE)
        took = inject(section, target, "same")
        target.send_line()
        runs = [line.split() for line in target.finish().succeeded().stdout.splitlines()]
    expect(len({digest for digest, _ in runs}) == 1, "the weights changed")
    seconds = [float(text) for _, text in runs]
    before, after = map(statistics.median, [seconds[1:TRAINING_RUNS_BEFORE], seconds[-9:]])
    section.note(
        f"PyTorch: injected in {took} ms; {len(runs)} runs gave the same weights, "
        f"in {1000 * before:.1f} ms before and {1000 * after:.1f} ms after"
    )


def run(section: Section) -> None:
    section.in_parallel(lambda name: compile_program(section, name), ["late", "start"])
    with section.check("PyTorch"):
        training(section)
    running_programs(section)
    with section.check("at start-up"):
        starts(section)
