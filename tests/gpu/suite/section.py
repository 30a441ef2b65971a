"""A section of the run: its log, its time limit and its findings."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")

BUNDLE = Path(__file__).resolve().parent.parent
FAILURES_SHOWN = 12


class Failure(Exception):
    """A check that did not hold, or a command that did not succeed."""


def expect(condition: bool, problem: str) -> None:
    if not condition:
        raise Failure(problem)


class Section:
    def __init__(self, name: str, logs: Path, programs: Path, jobs: int, limit: float) -> None:
        self.name = name
        self.programs = programs
        self.match = ""
        self.failures: list[str] = []
        self._jobs = jobs
        self._notes: list[str] = []
        self._passed = 0
        self._lock = threading.RLock()
        self._log = (logs / f"{name}.log").open("w", buffering=1)
        self._start = self._end = time.monotonic()
        self.deadline = self._start + limit

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end = time.monotonic()
        self._log.close()

    def log(self, text: str) -> None:
        with self._lock:
            print(text, file=self._log)

    def note(self, text: str) -> None:
        """Adds a line to the summary."""
        self.log(text)
        self._notes.append(text)

    def fail(self, problem: str) -> None:
        self.log(f"FAIL {problem}")
        self.failures.append(problem)

    @contextmanager
    def check(self, label: str) -> Iterator[None]:
        """Counts the block as one check. The section goes on if it fails."""
        try:
            yield
        except Failure as failure:
            self.fail(f"{label}: {failure}")
        else:
            with self._lock:
                self._passed += 1

    def in_parallel(self, work: Callable[[T], None], items: Iterable[T]) -> None:
        with ThreadPoolExecutor(self._jobs) as pool:
            list(pool.map(work, items))

    def summary(self) -> str:
        counts = f"{self._passed} passed, {len(self.failures)} failed"
        lines = self._notes + [f"FAIL {text[:400]}" for text in self.failures[:FAILURES_SHOWN]]
        if len(self.failures) > FAILURES_SHOWN:
            lines.append(f"... more in {self.name}.log")
        heading = f"{self.name}: {counts} ({self._end - self._start:.0f} s)\n"
        return heading + "".join(f"  {line}\n" for line in lines)
