"""The tracer's launch count for a training loop, against PyTorch's own profiler."""

import json
import re
import sys
from collections import Counter

from . import process
from .section import BUNDLE, Section, expect
from .utpx import JSON_REPORT, TRACER, call_counts


def stem(kernel: str) -> str:
    """A name without its template and call arguments, on which demanglers differ."""
    name = kernel.replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", name)[0].strip().split(" ")[-1]


def run(section: Section) -> None:
    with section.check("launch counts"):
        command: process.Command = [TRACER, *JSON_REPORT, "--", sys.executable, BUNDLE / "train.py"]
        outcome = process.run(section, command, limit=90).succeeded()
        traced, profiled = outcome.traced(), json.loads(outcome.stdout.splitlines()[-1])
        ours, theirs = traced["launches"], sum(profiled["kernels"].values())
        section.note(f"launches: utpx-trace {ours}, torch.profiler {theirs}")
        if ours != theirs:
            calls = {name: n for name, n in call_counts(traced).items() if "Launch" in name}
            section.note(f"launch calls: utpx-trace {calls}, torch.profiler {profiled['calls']}")
            excess: Counter[str] = Counter()
            for kernel in traced["kernels"]:
                excess[stem(str(kernel["name"]))] += kernel["launches"]
            for name, count in profiled["kernels"].items():
                excess[stem(name)] -= count
            differing = {name: count for name, count in excess.items() if count}
            section.note(f"utpx-trace less torch.profiler, by kernel: {differing}"[:1500])
        expect(ours == theirs, "they differ")
