"""Tells the test what a trainer does, and holds it still at the step where the test breaks a node."""

import hashlib
import os
import time

import torch

STEPS = 12
SAVE_STEPS = 2
RANK = int(os.environ["RANK"])


def begin_step(step):
    """Prints the step, counted from 1. The first attempt goes no further than `HOLD_AT`."""
    print(f"rank {RANK} begins step {step}", flush=True)
    if os.environ["ORCH_ATTEMPT"] == "1" and os.environ.get("HOLD_AT") == str(step):
        time.sleep(3600)


def batch(step):
    """Returns inputs that depend only on the rank and the step."""
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(1000 * RANK + step))


def small_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))


def show_weights(tensors):
    """Prints a hash of every bit of the weights."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr(tensor.tolist()).encode())
    print(f"rank {RANK} ends with weights {digest.hexdigest()}", flush=True)
