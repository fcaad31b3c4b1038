"""Trains a small model with millpond and with PyTorch's own allocator, and compares them.

Usage: python3 compare_pytorch.py LIBRARY    Exits with 1 if a run fails or the losses differ.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

STEPS = 120
WARM_UP_STEPS = 20
WIDTH = 1024
MIB = 1 << 20


@dataclass
class Run:
    losses: list[float]
    step_seconds: float
    peak_live: int
    peak_reserved: int


class Stats(ctypes.Structure):
    """The first fields of `millpond_stats`."""

    _fields_ = (
        ("earlier_fields", ctypes.c_uint64 * 6),
        ("peak_reserved", ctypes.c_uint64),
        ("peak_live", ctypes.c_uint64),
    )


class Millpond:
    """Becomes PyTorch's allocator. Make it before the first CUDA tensor."""

    def __init__(self, path: str) -> None:
        import torch

        self.library = ctypes.CDLL(path)
        self.library.millpond_last_error.restype = ctypes.c_char_p
        allocator = torch.cuda.memory.CUDAPluggableAllocator(
            path, "millpond_torch_alloc", "millpond_torch_free"
        )
        hooks = allocator.allocator()
        hooks.set_record_stream_fn(self.address("millpond_torch_record_stream"))
        hooks.set_reset_fn(self.address("millpond_torch_empty_cache"))
        torch.cuda.memory.change_current_allocator(allocator)

    def address(self, function: str) -> int | None:
        return ctypes.cast(self.library[function], ctypes.c_void_p).value

    def check(self, status: int) -> None:
        if status != 0:
            raise RuntimeError(self.library.millpond_last_error().decode())

    def end_step(self) -> None:
        self.check(self.library.millpond_end_step(0))

    def peaks(self) -> tuple[int, int]:
        stats = Stats()
        size = ctypes.c_size_t(ctypes.sizeof(stats))
        self.check(self.library.millpond_get_stats(0, ctypes.byref(stats), size))
        return stats.peak_live, stats.peak_reserved


def train(millpond: Millpond | None) -> Run:
    import torch

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    layers = []
    for _ in range(4):
        layers += [torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.GELU()]
        layers += [torch.nn.Linear(4 * WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    loader, main = torch.cuda.Stream(), torch.cuda.current_stream()
    losses, seconds = [], []
    for step in range(STEPS):
        start = time.perf_counter()
        # Batches vary in size, and come from a second stream, as a prefetching loader's do.
        with torch.cuda.stream(loader):
            batch = torch.randn(256 + step * 997 % 3840, WIDTH, device="cuda")
        main.wait_stream(loader)
        batch.record_stream(main)
        loss = torch.nn.functional.mse_loss(model(batch), batch.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        del batch, loss
        if millpond:
            millpond.end_step()
        seconds.append(time.perf_counter() - start)
    if millpond:
        live, reserved = millpond.peaks()
    else:
        live = torch.cuda.memory_stats()["requested_bytes.all.peak"]
        reserved = torch.cuda.max_memory_reserved()
    return Run(losses, statistics.median(seconds[WARM_UP_STEPS:]), live, reserved)


def train_apart(library: str, allocator: str) -> Run:
    """Trains in a new process, since a process cannot change its allocator twice."""
    command = [sys.executable, __file__, library, "--only", allocator]
    # cuBLAS is repeatable only with a fixed workspace.
    environment = {**os.environ, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    output = subprocess.check_output(command, env=environment, text=True)
    return Run(**json.loads(output.splitlines()[-1]))


def reason_to_skip() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "torch is not installed"
    import torch

    return None if torch.version.cuda and torch.cuda.is_available() else "torch finds no CUDA GPU"


def compare(theirs: Run, ours: Run) -> bool:
    print(f"{'':10}{'last loss':>12}{'peak live':>14}{'peak reserved':>16}{'median step':>14}")
    for name, run in ("PyTorch", theirs), ("millpond", ours):
        print(
            f"{name:10}{run.losses[-1]:12.6f}{run.peak_live / MIB:10.1f} MiB"
            f"{run.peak_reserved / MIB:12.1f} MiB{run.step_seconds * 1000:11.2f} ms"
        )
    same = ours.losses == theirs.losses and all(map(math.isfinite, ours.losses))
    print(f"The {STEPS} losses are identical." if same else "The losses DIFFER, or are not finite.")
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="the path of libmillpond_ffi.so")
    parser.add_argument("--only", choices=["pytorch", "millpond"], help="train once; print JSON")
    arguments = parser.parse_args()
    if not arguments.library.is_file():
        parser.error(f"there is no file {arguments.library}")
    library = str(arguments.library.resolve())
    if arguments.only:
        run = train(Millpond(library) if arguments.only == "millpond" else None)
        print(json.dumps(asdict(run)))
        return 0
    if why := reason_to_skip():
        print(f"SKIPPED the PyTorch comparison: {why}")
        return 0
    return 0 if compare(train_apart(library, "pytorch"), train_apart(library, "millpond")) else 1


if __name__ == "__main__":
    sys.exit(main())
