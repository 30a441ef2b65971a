"""Command lines for utpx-trace."""

from pathlib import Path
from typing import Any

from .process import REPORT, STATS, Command
from .section import BUNDLE, expect

TRACER = BUNDLE / "utpx-trace"
JSON_REPORT = ["--format", "json", "--output", REPORT]

LEGS = {
    "same": ["--mode", "MIRROR", "--addressing", "same"],
    "rewrite": ["--mode", "MIRROR", "--addressing", "rewrite"],
    "host": ["--mode", "HOST"],
}


def under_agent(leg: str, *command: str | Path) -> Command:
    """The fallback is always `host`, so nothing reaches the driver's managed allocator."""
    return [TRACER, "run", *LEGS[leg], "--fallback", "host", "--stats-file", STATS, "--", *command]


def expect_served(stats: dict[str, Any], leg: str, allocations: int) -> None:
    """Checks that the agent put this many allocations where `leg` says, and left them there."""
    expected: dict[str, int | str] = {"mirrored": 0, "host": 0, "demoted": 0, "native": 0}
    if leg == "host":
        expected |= {"host": allocations}
    else:
        expected |= {"mirrored": allocations, "addressing": leg}
    found = {name: stats[name] for name in expected}
    expect(found == expected, f"the agent counted {found}, not {expected}")


def call_counts(traced: dict[str, Any]) -> dict[str, int]:
    return {symbol: calls["count"] for symbol, calls in traced["calls"].items()}
