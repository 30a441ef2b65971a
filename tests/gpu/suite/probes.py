"""Uprobes and the agent's patches share the same functions, in any order of attach and detach."""

from typing import Any

from .build import BACK_ENDS
from .process import REPORT, Command, Process
from .section import Section, expect
from .utpx import JSON_REPORT, TRACER, attached, call_counts, expect_served, under_agent

# What one phase of programs/phases.cpp calls, and what only the agent calls.
PHASE = {"cuMemAllocManaged": 1, "cuLaunchKernel": 10, "cuMemFree_v2": 1}
AGENT_ONLY = ["cuMemMap", "cuMemHostRegister_v2", "cuMemcpyAsync", "cuMemsetD8Async"]
TRACE_SECONDS = 6


def run_phases(program: Process, first: int, last: int) -> None:
    for _ in range(first, last + 1):
        program.send_line()
    program.wait_until(lambda: f"phase {last} is right" in program.read("stdout"))


def expect_exact(traced: dict[str, Any], phases: int) -> None:
    expected = {symbol: phases * PHASE.get(symbol, 0) for symbol in [*PHASE, *AGENT_ONLY]}
    found = {symbol: call_counts(traced).get(symbol, 0) for symbol in expected}
    expect(found == expected, f"the tracer counted {found}, not {expected}")


def probes_first(section: Section, program: str, leg: str) -> None:
    """The probes attach before the agent patches, and detach while the program runs."""
    command = under_agent(leg, section.programs / program)
    tracer: Command = [TRACER, *JSON_REPORT, "--duration", str(TRACE_SECONDS), "--"]
    with Process(section, [*tracer, *command]) as both:
        run_phases(both, 1, 2)
        both.wait_until(lambda: both.read(REPORT).endswith("}\n"))
        run_phases(both, 3, 100)
        outcome = both.finish().succeeded()
    expect_exact(outcome.traced(), 2)
    expect_served(outcome.stats(), leg, 100)


def agent_first(section: Section, program: str, leg: str) -> None:
    """The probes attach after the agent has patched, and detach while the program runs."""
    with Process(section, under_agent(leg, section.programs / program)) as target:
        run_phases(target, 1, 1)
        with attached(section, target.pid) as tracer:
            run_phases(target, 2, 3)
            tracer.interrupt()
            expect_exact(tracer.finish().succeeded().traced(), 2)
        run_phases(target, 4, 4)
        expect_served(target.finish().succeeded().stats(), leg, 4)


def run(section: Section) -> None:
    # One at a time: another run's probes would upset the order.
    for back_end, leg in zip(BACK_ENDS, ["rewrite", "same"], strict=True):
        with section.check(f"probes first, {back_end}, {leg}"):
            probes_first(section, f"phases-{back_end}", leg)
    for back_end, leg in zip(BACK_ENDS, ["same", "rewrite"], strict=True):
        with section.check(f"agent first, {back_end}, {leg}"):
            agent_first(section, f"phases-{back_end}", leg)
