"""The tracer on a program with a static runtime: alone, and over the agent."""

from . import process
from .process import Command
from .section import Section, expect
from .utpx import JSON_REPORT, TRACER, call_counts, under_agent

ROUNDS = 5
ARGUMENTS = [str(1 << 20), str(ROUNDS)]
KERNELS = dict.fromkeys(["copy", "mul", "add", "triad"], ROUNDS)


def trace(section: Section, label: str, command: Command, allocator: str) -> None:
    traced = process.run(section, [TRACER, *JSON_REPORT, "--", *command]).succeeded().traced()
    calls = call_counts(traced)
    kernels = {str(entry["name"]).split("(")[0]: entry["launches"] for entry in traced["kernels"]}
    section.note(f"{label}: verdict {traced['verdict']}; kernels {kernels}")
    section.note("  " + ", ".join(f"{symbol} {count}" for symbol, count in calls.items()))
    # The log gets the report as a user sees it.
    process.run(section, [TRACER, "--", *command]).succeeded()

    expect(kernels == KERNELS, f"the kernels are not {KERNELS}")
    expected = {allocator: 3, "cuMemFree_v2": 3, "cuLaunchKernel": sum(KERNELS.values())}
    expect(expected.items() <= calls.items(), f"the calls do not include {expected}")
    expect(traced["verdict"] == "ok", f"the verdict is {traced['verdict']}, not ok")


def run(section: Section) -> None:
    plain: Command = [section.programs / "stream-explicit", *ARGUMENTS]
    managed = under_agent("same", section.programs / "stream-managed", *ARGUMENTS)
    for label, command, allocator in [
        ("plain memory", plain, "cuMemAlloc_v2"),
        ("managed memory under the agent", managed, "cuMemAllocManaged"),
    ]:
        with section.check(label):
            trace(section, label, command, allocator)
