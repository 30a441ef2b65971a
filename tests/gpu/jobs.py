"""A training job for the tracer to attach to: `jobs.py torch` or `jobs.py jax`.

It prints `ready` once it is warm, and stops after 30 s. The PyTorch one leaks: it keeps a
cumulative sum from every third step. That is larger than its other tensors, so PyTorch's cache
cannot serve it, and the driver is called for the leak itself.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable
from typing import Any


def torch_step() -> Callable[[], None]:
    import torch

    layers = [torch.nn.Linear(1024, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 10)]
    model = torch.nn.Sequential(*layers).cuda()
    optimiser = torch.optim.AdamW(model.parameters())
    batch, labels = torch.randn(4096, 1024), torch.zeros(4096, dtype=torch.long, device="cuda")
    table = torch.ones(4096, 4096, device="cuda")
    history, steps = [], itertools.count()

    def step() -> None:
        inputs = batch.cuda()
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimiser.step()
        if next(steps) % 3 == 0:
            history.append(torch.cumsum(table, 1))
        time.sleep(0.02)

    return step


def jax_step() -> Callable[[], None]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    def loss(weights: Any, batch: Any) -> Any:
        return jax.numpy.mean(jax.numpy.tanh(batch @ weights) ** 2)

    update = jax.jit(lambda weights, batch: weights - 0.1 * jax.grad(loss)(weights, batch))
    batch = jax.numpy.ones((512, 512))
    state = [batch]

    def step() -> None:
        state[0] = update(state[0], batch).block_until_ready()

    return step


def main() -> None:
    step = {"torch": torch_step, "jax": jax_step}[sys.argv[1]]()
    for _ in range(5):
        step()
    print("ready", flush=True)
    end = time.monotonic() + 30
    while time.monotonic() < end:
        step()


if __name__ == "__main__":
    main()
