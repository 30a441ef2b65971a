"""STREAM on managed memory under the agent, against its baseline with explicit copies."""

import json
from collections import defaultdict
from statistics import median

from . import process
from .section import Section, expect
from .utpx import expect_served, under_agent

ELEMENTS = 1 << 27
TOTAL_BYTES = 3 * 8 * ELEMENTS
ROUNDS = 100
TARGET = 0.98
# Interleaved, so that drift hits each alike. HOST is some fifty times slower, and runs once.
ORDER = [*["explicit", "same", "rewrite"] * 3, "host"]

Figures = dict[str, float]


def measure(section: Section, leg: str) -> Figures:
    arguments = [str(ELEMENTS), str(ROUNDS)]
    if leg == "explicit":
        outcome = process.run(section, [section.programs / "stream-explicit", *arguments])
        outcome.succeeded()
    else:
        command = under_agent(leg, section.programs / "stream-managed", *arguments)
        outcome = process.run(section, command)
        stats = outcome.succeeded().stats()
        expect_served(stats, leg, 3)
        moved = stats["bytes_up"], stats["bytes_down"]
        expect(max(moved) <= TOTAL_BYTES, f"{moved} bytes moved up and down, of {TOTAL_BYTES}")
    return {**json.loads(outcome.stdout), "whole_s": outcome.seconds}


def run(section: Section) -> None:
    runs: dict[str, list[Figures]] = defaultdict(list)
    for leg in ORDER:
        with section.check(leg):
            figures = measure(section, leg)
            runs[leg].append(figures)
    expect("explicit" in runs, "there is no baseline")
    medians = {
        leg: {name: median(figures[name] for figures in repeats) for name in repeats[0]}
        for leg, repeats in runs.items()
    }
    baseline = medians["explicit"]

    section.note(f"3 x 1 GiB, {ROUNDS} rounds, medians. Kernel GB/s leaves out round 1, which")
    section.note("carries the upload (in the twin too); 'with 1' includes it. Times in seconds.")
    section.note(
        "leg      kernel GB/s (min-max)  ratio  with 1   fill round 1  check  whole  ratio"
    )
    for leg, figures in medians.items():
        spread = [repeat["steady_gbps"] for repeat in runs[leg]]
        ratio = figures["steady_gbps"] / baseline["steady_gbps"]
        section.note(
            f"{leg:9}{figures['steady_gbps']:8.1f} ({min(spread):5.0f}-{max(spread):5.0f})"
            f"{ratio:7.3f}{figures['overall_gbps']:8.1f}{figures['fill_s']:7.2f}"
            f"{figures['first_s']:8.2f}{figures['check_s']:7.2f}{figures['whole_s']:7.2f}"
            f"{figures['whole_s'] / baseline['whole_s']:7.2f}"
        )
        if leg in ("same", "rewrite"):
            with section.check(f"{leg} reaches {TARGET} of the twin's kernel bandwidth"):
                expect(ratio >= TARGET, f"it reaches {ratio:.3f}")
    section.note(f"The target for the kernel ratio of same and rewrite is {TARGET}.")
