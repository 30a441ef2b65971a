"""Long random programs against plain arrays, with each addressing and each back end."""

from itertools import product

from . import process
from .section import Section, expect
from .utpx import FAULT_BACK_ENDS, expect_addressing, expect_back_end, under_agent

OPERATIONS = 100_000
CASES = (
    "random_operations_match_a_plain_array",
    "random_operations_in_three_threads_match_plain_arrays",
)
# Its operations move megabytes each.
LARGE_CASE, LARGE_OPERATIONS = "long_scans_among_random_operations_match_plain_arrays", 2000


def run(section: Section) -> None:
    ways = list(product(("same", "rewrite"), FAULT_BACK_ENDS))
    runs = [(case, *way) for case in (*CASES, LARGE_CASE) for way in ways]

    def run_one(job: tuple[int, tuple[str, str, str]]) -> None:
        seed, (case, leg, back_end) = job
        share = OPERATIONS // (len(CASES) * len(ways))
        operations = LARGE_OPERATIONS if case == LARGE_CASE else share
        label = f"{case} {leg} {back_end} seed {seed}"
        with section.check(label):
            settings = ["env", f"MODEL_SEED={seed}", f"MODEL_OPERATIONS={operations}"]
            program = under_agent(leg, section.programs / "cases-runtime", case, faults=back_end)
            outcome = process.run(section, [*settings, *program]).succeeded()
            stats = outcome.stats()
            counts = ", ".join(f"{n} {stats[n]}" for n in ("faults", "mirrored", "demoted"))
            section.note(f"{label}: {operations} operations, {outcome.seconds:.0f} s, {counts}")
            expect_back_end(stats, back_end)
            expect_addressing(stats, leg)
            expect(stats["faults"] >= operations // 10, "too little of the run was on mirrors")

    # One at a time: processes are time-sliced on a GPU, and each of their many waits costs a slice.
    for job in enumerate(runs, start=1):
        run_one(job)
