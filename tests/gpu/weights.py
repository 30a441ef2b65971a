"""Prints a digest of the weights after a deterministic run of the training loop."""

import hashlib

from train import make_deterministic, train


def main() -> None:
    make_deterministic()
    for weights in train().parameters():
        print(hashlib.sha256(weights.detach().cpu().numpy().tobytes()).hexdigest())


if __name__ == "__main__":
    main()
