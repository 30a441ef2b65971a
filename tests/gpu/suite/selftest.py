"""`utpx-trace selftest`, which keeps away from the driver's managed allocator by itself."""

import json

from . import process
from .section import Section, expect
from .utpx import TRACER

COMMAND: process.Command = [TRACER, "selftest", "--vendor", "nvidia"]
# The command's own limit is a minute.
LIMIT = 65
# PCIe is many times slower than any device's memory.
MIN_SPEEDUP = 3


def run(section: Section) -> None:
    with section.check("as text"):
        # The log gets the report as a user sees it.
        outcome = process.run(section, COMMAND, LIMIT)
        for line in outcome.stdout.splitlines():
            if any(word in line for word in ("GB/s", "PASSED", "FAILED")):
                section.note(line.strip())
        outcome.succeeded()
    with section.check("as JSON"):
        outcome = process.run(section, [*COMMAND, "--format", "json"], LIMIT).succeeded()
        gpu = json.loads(outcome.stdout)["gpus"][0]
        limited = [check["setup"] for check in gpu["checks"] if check["state"] == "limited"]
        expect(not limited, f"these are unavailable: {limited}")
        expect(gpu["speedup"] >= MIN_SPEEDUP, f"the mirror gains only {gpu['speedup']:.1f}x")
