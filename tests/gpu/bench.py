#!/usr/bin/env python3
"""Measures utpx against what a user would do without it, and prints a table.

The agent's rows need nvcc and an NVIDIA GPU. The tracer's need root; `probe` and `probe-endbr` also
need bpftrace, and the others PyTorch and a GPU. A row that cannot run says so. A missed target
is no failure; a wrong result is.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from suite import agent_speed, chart, tracer_speed
from suite.figures import Row, table
from suite.section import Section

NAMES = [*(plan.row.name for plan in agent_speed.PLANS), *tracer_speed.NAMES]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of: {', '.join(NAMES)} (default: all)")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each leg (default: 5)")
    parser.add_argument(
        "--leg",
        action="append",
        choices=list(agent_speed.MIRRORS),
        help="run the agent only in this way; may be repeated",
    )
    parser.add_argument(
        "--native-managed",
        action="store_true",
        help="also measure the driver's own managed memory, up to 6 GiB of it, with no agent",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("bench"),
        help="directory for bench.md, bench.json, bench.svg and the logs (default: bench)",
    )
    parser.add_argument("--arch", default="native", help="nvcc's -arch (default: native)")
    parser.add_argument("--build-dir", type=Path, help="keep the programs here and reuse them")
    arguments = parser.parse_args()
    for name in set(arguments.rows) - set(NAMES):
        parser.error(f"unknown row {name!r}; use {', '.join(NAMES)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    out, names, repeats = arguments.out, arguments.rows or NAMES, arguments.repeats
    legs = arguments.leg or list(agent_speed.MIRRORS)
    legs += [agent_speed.NATIVE] if arguments.native_managed else []
    out.mkdir(parents=True, exist_ok=True)
    agent: list[Row] = []
    with tempfile.TemporaryDirectory() as temporary:
        programs = (arguments.build_dir or Path(temporary)).resolve()
        programs.mkdir(parents=True, exist_ok=True)
        with Section("bench", out, programs, os.cpu_count() or 1, math.inf) as section:
            with section.check("the agent's rows"):
                agent = agent_speed.run(section, names, legs, repeats, arguments.arch)
            tracer = tracer_speed.run(section, names, repeats)
    tables = "\n".join(table(rows) for rows in (agent, tracer) if rows)
    (out / "bench.md").write_text(tables)
    (out / "bench.json").write_text(json.dumps([asdict(row) for row in agent + tracer]) + "\n")
    if picture := chart.draw(agent):
        (out / "bench.svg").write_text(picture)
    print(f"\n{section.summary()}\n{tables}", end="")
    return 1 if section.failures else 0


if __name__ == "__main__":
    sys.exit(main())
