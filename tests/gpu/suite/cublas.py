"""A closed-source library's kernels on mirrored arrays."""

from . import process
from .section import Section
from .utpx import LEGS, expect_served, under_agent


def run(section: Section) -> None:
    def run_leg(leg: str) -> None:
        with section.check(leg):
            outcome = process.run(section, under_agent(leg, section.programs / "blas"))
            expect_served(outcome.succeeded().stats(), leg, 3)

    section.in_parallel(run_leg, LEGS)
