"""The benchmark's rows for the agent: programs on managed memory, against their baselines."""

import json
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from . import process
from .build import NVCC, SOURCES, make
from .figures import Row, duration
from .section import Section, expect
from .utpx import expect_addressing, expect_back_end, under_agent

Figures = dict[str, float]

# Each leg's addressing and fault back end.
MIRRORS = {
    "userfaultfd": ("same", "userfaultfd"),
    "mprotect": ("same", "mprotect"),
    "rewrite": ("rewrite", "userfaultfd"),
}
# The driver's own managed memory, with no agent.
NATIVE = "native"
TWINS = {
    "pageable": "malloc and copies",
    "pinned": "pinned buffers and copies",
    "host": "`HOST` mode",
}
MIB = 1 << 20


@dataclass(frozen=True)
class Plan:
    row: Row
    program: str
    twin: str | None
    # From one repeat's figures: the leg's, then the baseline's.
    figure: Callable[[Figures, Figures], float]
    absolute: Callable[[list[Figures]], str]
    needs_agent: bool = False


def typical(runs: list[Figures], key: str) -> float:
    return median(run[key] for run in runs)


def timed(
    name: str, work: str, program: str, twin: str, target: float, key: str = "seconds"
) -> Plan:
    return Plan(
        Row(name, work, TWINS[twin], f"<= {target}x"),
        program,
        twin,
        lambda ours, theirs: ours[key] / theirs[key],
        lambda runs: duration(typical(runs, key)),
    )


def against(baseline: str, plan: Plan) -> Plan:
    return replace(plan, row=replace(plan.row, baseline=baseline))


PLANS = [
    Plan(
        Row("stream", "STREAM kernels' bandwidth", "explicit copies", ">= 0.995x", "{:.3f}x"),
        "stream",
        "pageable",
        lambda ours, theirs: ours["gbps"] / theirs["gbps"],
        lambda runs: f"{typical(runs, 'gbps'):,.0f} GB/s",
    ),
    timed("whole", "Whole program on 3 GiB", "stream", "pageable", 0.7, "process_s"),
    timed("whole-pinned", "Whole program on 3 GiB", "stream", "pinned", 0.8, "process_s"),
    timed("cg", "Conjugate gradients", "cg", "pageable", 1.05),
    timed("stencil", "Stencil with snapshots", "stencil", "pageable", 1.05),
    timed("ping-pong", "Host and kernel in turn, 256 MiB", "ping_pong", "pinned", 1.15),
    against("plain memory", timed("scan", "Host reads 1 GiB in order", "scan", "pageable", 1.1)),
    against(
        "launch and copy",
        timed("one-value", "Launch, wait, read one value", "one_value", "pageable", 1.3),
    ),
    timed("next-batch", "A thread fills a batch while kernels run", "next_batch", "host", 1.2),
    timed("table", "A thread reads a table while kernels run", "table", "host", 1.2),
    Plan(
        Row("launch", "Empty launch, 10,000 allocations", "no agent", "<= +100 ns", "{:+.0f} ns"),
        "launch",
        None,  # It runs its own.
        lambda ours, _: ours["extra_s"] * 1e9,
        lambda runs: duration(typical(runs, "plain_s")),
    ),
    Plan(
        Row("sparse", "Moved each way for one value in 1 GiB", "", "<= 128 KiB", "{:.0f} KiB"),
        "sparse",
        None,
        lambda ours, _: max(ours["bytes_up"], ours["bytes_down"]) / ours["touches"] / 1024,
        lambda _: "",
        needs_agent=True,
    ),
    Plan(
        Row("memory", "Host memory (PSS)", "the bytes touched", "<= 1.05x + 64 MiB"),
        "footprint",
        None,
        lambda ours, _: ours["bytes"] / ours["touched"],
        lambda runs: f"{typical(runs, 'touched') / MIB:,.0f} MiB",
    ),
]


def build(section: Section, programs: list[str], arch: str) -> None:
    nvcc = [NVCC, "-O2", "-std=c++20", f"-arch={arch}"]

    def make_one(name: str) -> None:
        make(section, f"bench-{name}", [*nvcc, SOURCES / f"bench/{name}.cu", "-ldl"])

    section.in_parallel(make_one, programs)


def measure(section: Section, program: str, leg: str) -> Figures:
    path = section.programs / f"bench-{program}"
    if leg in MIRRORS:
        addressing, faults = MIRRORS[leg]
        outcome = process.run(section, under_agent(addressing, path, "managed", faults=faults))
        stats = outcome.succeeded().stats()
        expect_back_end(stats, faults)
        expect_addressing(stats, addressing)
        expect(stats["mirrored"] > 0, "the agent mirrored nothing")
        moved = {key: stats[key] for key in ("bytes_up", "bytes_down")}
    else:
        command = under_agent(leg, path, "managed") if leg == "host" else [path, leg]
        outcome, moved = process.run(section, command).succeeded(), {}
    return {**json.loads(outcome.stdout), **moved, "process_s": outcome.seconds}


def run(section: Section, names: list[str], legs: list[str], repeats: int, arch: str) -> list[Row]:
    plans = [plan for plan in PLANS if plan.row.name in names]
    if not shutil.which(NVCC):
        return [replace(plan.row, not_run="needs nvcc and an NVIDIA GPU") for plan in plans]
    if not plans:
        return []
    programs = list(dict.fromkeys(plan.program for plan in plans))
    build(section, [*programs, "idle"], arch)
    with process.Process(section, [section.programs / "bench-idle"], math.inf) as idle:
        idle.wait_until(lambda: "ready" in idle.read("stdout"))
        for program in programs:
            print(f"{program}...", flush=True)
            with section.check(program):
                compare(section, [plan for plan in plans if plan.program == program], legs, repeats)
    return [plan.row for plan in plans]


def compare(section: Section, plans: list[Plan], legs: list[str], repeats: int) -> None:
    """Fills in the rows of one program. Each repeat runs every leg, in rotating order."""
    legs = [leg for leg in legs if leg != NATIVE or not plans[0].needs_agent]
    order = [*dict.fromkeys(plan.twin for plan in plans if plan.twin), *legs]
    runs: dict[str, list[Figures]] = {leg: [] for leg in order}
    for repeat in range(repeats):
        first = repeat % len(order)
        for leg in order[first:] + order[:first]:
            runs[leg].append(measure(section, plans[0].program, leg))
    for leg, figures in runs.items():
        medians = ", ".join(f"{key} {typical(figures, key):.4g}" for key in figures[0])
        section.note(f"{plans[0].program} {leg}: {medians}")
    for plan in plans:
        twins = runs[plan.twin or legs[0]]
        plan.row.absolute = plan.absolute(twins)
        for leg in legs:
            for ours, theirs in zip(runs[leg], twins, strict=True):
                plan.row.add(leg, plan.figure(ours, theirs))
