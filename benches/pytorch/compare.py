"""Runs the same jobs on millpond and on PyTorch's allocator, by default and expandable.

Usage: python compare.py [empty|train|fsdp2]...    Exits with 1 if a run fails or the losses differ.
"""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

ALLOCATORS = {
    "PyTorch": {},
    "PyTorch, expandable": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
    "millpond": {"MILLPOND_ENABLE": "1"},
}
UNSET = "MILLPOND_ENABLE", "MILLPOND_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
ROUNDS = 5
MIB = 1 << 20


def run(job: str, variables: dict[str, str]) -> dict[str, Any]:
    """Runs it in a new process, since a process cannot change its allocator twice."""
    environment = {name: value for name, value in os.environ.items() if name not in UNSET}
    # cuBLAS is repeatable only with a fixed workspace.
    environment.update(variables, CUBLAS_WORKSPACE_CONFIG=":4096:8")
    command = [sys.executable, str(Path(__file__).with_name("workloads.py")), job]
    return dict(json.loads(subprocess.check_output(command, env=environment).splitlines()[-1]))


def empty() -> bool:
    """The allocators take turns, and each keeps its best, since other load only adds time."""
    rounds = [[run("empty", variables) for variables in ALLOCATORS.values()] for _ in range(ROUNDS)]
    print(f"\n{'ns to allocate and free':24}" + "".join(f"{case:>22}" for case in rounds[0][0]))
    for name, runs in zip(ALLOCATORS, zip(*rounds, strict=True), strict=True):
        print(f"{name:24}" + "".join(f"{min(r[case] for r in runs):22.0f}" for case in runs[0]))
    seconds = statistics.median(run("enable", {})["seconds"] for _ in range(ROUNDS))
    print(f"Switching on takes {seconds * 1000:.1f} ms.")
    return True


def training(job: str) -> bool:
    runs = {name: run(job, variables) for name, variables in ALLOCATORS.items()}
    if why := runs["PyTorch"].get("skipped"):
        print(f"SKIPPED {job}: {why}")
        return True
    print(f"\n{job:24}{'peak live':>14}{'peak reserved':>16}{'waste':>8}{'median step':>14}")
    for name, one in runs.items():
        print(
            f"{name:24}{one['live'] / MIB:10.0f} MiB{one['reserved'] / MIB:12.0f} MiB"
            f"{one['reserved'] / one['live'] - 1:8.1%}{one['seconds'] * 1000:11.2f} ms"
        )
    theirs, ours = runs["PyTorch"]["losses"], runs["millpond"]["losses"]
    if not theirs:
        print("Its losses mean nothing here, and were not compared.")
        return True
    same = ours == theirs and all(map(math.isfinite, ours))
    print(
        f"The {len(ours)} losses are identical."
        if same
        else "The losses DIFFER, or are not finite."
    )
    return same


def main() -> int:
    jobs = sys.argv[1:] or ["empty", "train", "fsdp2"]
    if not set(jobs) <= {"empty", "train", "fsdp2"}:
        sys.exit(__doc__)
    outcomes = [empty() if job == "empty" else training(job) for job in jobs]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
