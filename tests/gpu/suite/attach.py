"""The tracer on running PyTorch and JAX jobs, and on a program that leaks."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import process
from .process import Command, Process
from .section import BUNDLE, Section, expect
from .utpx import JSON_REPORT, TRACER

PROMPT_SECONDS = 1.0


@contextmanager
def running(section: Section, framework: str) -> Iterator[Process]:
    with Process(section, [sys.executable, BUNDLE / "jobs.py", framework], limit=100) as job:
        job.wait_until(lambda: "ready" in job.read("stdout"))
        yield job


def functions(stack: list[dict[str, Any]]) -> str:
    return " < ".join(str(frame["function"]).split("(")[0] for frame in stack if frame["function"])


def findings(traced: dict[str, Any]) -> list[str]:
    return [finding["kind"] for finding in traced["findings"]]


def attach(section: Section, label: str, pid: int) -> dict[str, Any]:
    """Also logs the report as a user sees it."""
    options = ["--pid", str(pid), "--stacks", "--duration", "4"]
    traced = process.run(section, [TRACER, *JSON_REPORT, *options]).succeeded().traced()
    process.run(section, [TRACER, *options]).succeeded()
    top = [f"{str(it['name'])[:70]} ({it['launches']})" for it in traced["kernels"][:3]]
    section.note(f"{label}: {traced['launches']} launches; {', '.join(top)}")
    section.note(f"  findings {findings(traced)}; GPUs {traced['gpus']}")
    expect(all(kernel["name"] for kernel in traced["kernels"]), "a kernel has no name")
    return traced


def time_prompts(section: Section, pid: int) -> None:
    start = time.monotonic()
    with Process(section, [TRACER, "--events", "--pid", str(pid)]) as tracer:
        tracer.wait_until(lambda: bool(tracer.read("stdout")))
        first = time.monotonic()
        tracer.interrupt()
        tracer.finish().succeeded()
        times = first - start, time.monotonic() - first
    section.note(f"  first event after {times[0]:.2f} s; prompt {times[1]:.2f} s after Ctrl-C")
    expect(max(times) < PROMPT_SECONDS, f"one of them is over {PROMPT_SECONDS} s")


def on_pytorch(section: Section) -> None:
    with running(section, "torch") as job:
        traced = attach(section, "PyTorch", job.pid)
        time_prompts(section, job.pid)
    leak = traced["allocation_sites"][0]
    section.note(f"  {leak['live_bytes']} bytes live from {functions(leak['stack'])[:900]}")
    expect("cumsum" in functions(leak["stack"]), "the largest site is not the planted leak")
    expect("steady_growth" in findings(traced), "no growth was found")


def on_jax(section: Section) -> None:
    with running(section, "jax") as job:
        attach(section, "JAX", job.pid)
        time_prompts(section, job.pid)


def on_leak(section: Section) -> None:
    command: Command = [TRACER, *JSON_REPORT, "--stacks", "--events", "launch", "--"]
    outcome = process.run(section, [*command, section.programs / "leak"]).succeeded()
    traced, launch = outcome.traced(), json.loads(outcome.stderr.splitlines()[0])["arguments"]
    process.run(section, [TRACER, "--stacks", "--", section.programs / "leak"]).succeeded()
    leak = traced["allocation_sites"][0]
    section.note(f"leak.cu: {leak['live_bytes']} bytes live from {functions(leak['stack'])}")
    expect("save_checkpoint" in functions(leak["stack"]), "the largest site is not the leak")
    expect((leak["live_bytes"], leak["device"]) == (90 * 4 << 20, 0), "its size or device is wrong")
    expect(findings(traced) == ["steady_growth"], f"the findings are {findings(traced)}")
    expect(len(traced["failed_allocations"]) == 1, "the failed allocation was not seen")
    expect([launch["grid"], launch["block"]] == [[7, 3, 2], [64, 2, 1]], f"a launch has {launch}")

    shared: Command = [TRACER, *JSON_REPORT, "--", section.programs / "leak-shared"]
    rows = process.run(section, shared).succeeded().traced()["memory_by_library"]
    libraries = [row["library"] for row in rows]
    expect(libraries == ["leak-shared"], f"with a shared runtime, the callers are {libraries}")


def run(section: Section) -> None:
    with section.check("doctor"):
        process.run(section, [TRACER, "doctor"]).succeeded()
    for label, work in [("leak", on_leak), ("PyTorch", on_pytorch), ("JAX", on_jax)]:
        with section.check(label):
            work(section)
