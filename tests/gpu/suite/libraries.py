"""Libraries give the same bits on mirrored memory as on plain memory with no agent."""

import sys
from concurrent.futures import ThreadPoolExecutor

from . import process
from .process import Command
from .section import BUNDLE, Failure, Section, expect
from .utpx import expect_addressing, under_agent

COUNTERS = ("mirrored", "host", "demoted", "faults", "rewritten")


def run(section: Section) -> None:
    programs: dict[str, Command] = {
        name: [sys.executable, BUNDLE / "arrays.py", name]
        for name in ("cupy", "cublas", "cufft", "cusparse")
    }
    programs["thrust"] = [section.programs / "algorithms"]
    training: Command = [sys.executable, BUNDLE / "weights.py"]

    commands = {("torch", "plain"): training, ("torch", "same"): under_agent("same", *training)}
    for name, command in programs.items():
        commands[name, "plain"] = [*command, "plain"]
        for leg in ("same", "rewrite"):
            commands[name, leg] = under_agent(leg, *command, "managed")
    with ThreadPoolExecutor(len(commands)) as pool:
        runs = {key: pool.submit(process.run, section, line) for key, line in commands.items()}

    def compare(name: str, leg: str) -> None:
        plain, served = (runs[name, which].result().succeeded() for which in ("plain", leg))
        expect(bool(plain.stdout), "the program printed no results")
        expect(served.stdout == plain.stdout, "the results differ from those on plain memory")
        stats = served.stats()
        counts = ", ".join(f"{counter} {stats[counter]}" for counter in COUNTERS)
        section.note(f"{name} {leg}: identical; {counts}")
        expect(stats["native"] == 0, "the driver's managed allocator was called")
        if name == "torch":
            expect(stats["mirrored"] + stats["host"] == 0, "it used managed memory")
        else:
            expect_addressing(stats, leg)
            expect(stats["mirrored"] >= 2 and stats["faults"] > 0, "no mirror was used")
            expect(leg == "rewrite" or stats["demoted"] == 0, "a mirror was demoted")

    for name in [*programs, "torch"]:
        with section.check(f"{name} same"):
            compare(name, "same")
    # A library may hide a pointer where `rewrite` cannot see it, and then stop; but it may not
    # give a wrong result.
    for name in programs:
        with section.check(f"{name} rewrite"):
            try:
                runs[name, "rewrite"].result().succeeded()
            except Failure as failure:
                section.note(f"{name} rewrite: does not run; {failure}"[:400])
            else:
                compare(name, "rewrite")
