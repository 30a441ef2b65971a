"""A launch-bound PyTorch loop, for timing the overhead of a tracer.

Each argument is one run: its seconds, with `:profiled` after them for a run under the profiler.
It prints `ready` once it is warm, starts each run on a line from stdin, and ends it with a line of
JSON: the steps made, and the seconds that one took.
"""

import json
import sys
import time
from contextlib import nullcontext

import torch
from torch.profiler import ProfilerActivity, profile

BATCH = 200


def run(seconds: float) -> dict[str, float]:
    identity = torch.eye(32, dtype=torch.float64, device="cuda")
    values, steps = torch.zeros_like(identity), 0
    torch.cuda.synchronize()
    start = time.perf_counter()
    while time.perf_counter() - start < seconds:
        for _ in range(BATCH):
            values = torch.relu(values @ identity + 1)
        steps += BATCH
    torch.cuda.synchronize()
    taken = time.perf_counter() - start
    if not bool((values == steps).all()):
        sys.exit(f"the loop's result is not {steps}")
    return {"steps": steps, "seconds": taken / steps}


def main() -> None:
    run(0.5)
    print("ready", flush=True)
    for argument in sys.argv[1:]:
        seconds, _, profiled = argument.partition(":")
        sys.stdin.readline()
        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
        with profile(activities=activities) if profiled else nullcontext():
            figures = run(float(seconds))
        print(json.dumps(figures), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
