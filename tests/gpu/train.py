"""A small training loop that profiles itself, from before its first use of the GPU to its last.

Prints one line of JSON: the kernels that ran, and the calls that launched them, each by name.
"""

import json
import os
import tempfile
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

STEPS = 20


def make_deterministic() -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS is deterministic only with this.
    torch.use_deterministic_algorithms(True)


def train() -> Any:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 30 * 30, 128),
        nn.Dropout(),
        nn.Linear(128, 10),
    ).cuda()
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        images = torch.randn(32, 3, 32, 32, device="cuda")
        labels = torch.randint(10, (32,), device="cuda")
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
    torch.cuda.synchronize()
    return model


def main() -> None:
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        train()
    with tempfile.TemporaryDirectory() as directory:
        profiler.export_chrome_trace(f"{directory}/trace.json")
        with open(f"{directory}/trace.json") as file:
            events = json.load(file)["traceEvents"]

    def names(*categories: str) -> list[str]:
        return [event["name"] for event in events if event.get("cat") in categories]

    calls = [name for name in names("cuda_runtime", "cuda_driver") if "Launch" in name]
    print(json.dumps({"kernels": Counter(names("kernel")), "calls": Counter(calls)}))


if __name__ == "__main__":
    main()
