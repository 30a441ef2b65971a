"""Prints a digest of the weights after a deterministic run of the training loop."""

import hashlib
import os

import torch
from train import train


def main() -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS is deterministic only with this.
    torch.use_deterministic_algorithms(True)
    for weights in train().parameters():
        print(hashlib.sha256(weights.detach().cpu().numpy().tobytes()).hexdigest())


if __name__ == "__main__":
    main()
