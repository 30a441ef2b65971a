"""Repeats a deterministic training run, and prints each one's time and a digest of its weights.

Stops a few runs after a line of input comes.
"""

import hashlib
import select
import sys
import time

from train import make_deterministic, train

RUNS_AFTER = 10


def main() -> None:
    make_deterministic()
    left = RUNS_AFTER
    while left:
        start, digest = time.monotonic(), hashlib.sha256()
        for weights in train().parameters():
            digest.update(weights.detach().cpu().numpy().tobytes())
        print(f"{digest.hexdigest()} {time.monotonic() - start:.4f}", flush=True)
        left -= bool(select.select([sys.stdin], [], [], 0)[0])


if __name__ == "__main__":
    main()
