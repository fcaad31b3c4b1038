"""The jobs of `compare.py`. Each prints its figures as JSON, and none mentions an allocator."""

from __future__ import annotations

import json
import os
import random
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def enable() -> dict[str, float]:
    start = time.perf_counter()
    import millpond.torch

    millpond.torch.enable()
    return {"seconds": time.perf_counter() - start}


def empty() -> dict[str, float]:
    rng, device = random.Random(0), torch.device("cuda")

    def tensor(size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    def best(work: Callable[[], object], pairs: int) -> float:
        calls = 2000 // pairs
        return min(timeit.repeat(work, number=calls, repeat=100)) / (calls * pairs) * 1e9

    times = {"one of 1 MiB": best(lambda: tensor(1 << 20), 1)}
    sizes = [int(2 ** rng.uniform(8, 23)) for _ in range(1000)]
    # A model's weights, with holes between them.
    _kept = [tensor(size) for size in sizes][::2]
    times["500 of mixed sizes"] = best(lambda: [tensor(size) for size in sizes[:500]], 500)
    with torch.cuda.stream(torch.cuda.Stream()):
        times["one, on a side stream"] = best(lambda: tensor(1 << 20), 1)
    return times


def measured(step: Callable[[int], Tensor], steps: int, computes: bool) -> dict[str, Any]:
    losses, seconds = [], []
    for number in range(steps):
        start = time.perf_counter()
        losses.append(step(number).item())
        seconds.append(time.perf_counter() - start)
    return {
        "losses": losses if computes else [],
        "seconds": statistics.median(seconds[steps // 5 :]),
        "live": torch.cuda.memory_stats()["requested_bytes.all.peak"],
        "reserved": torch.cuda.max_memory_reserved(),
    }


def train() -> dict[str, Any]:
    """Batches vary in size, and come from a second stream, as a prefetching loader's do."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    width, layers = 1024, []
    for _ in range(4):
        layers += [nn.Linear(width, 4 * width), nn.GELU()]
        layers += [nn.Linear(4 * width, width), nn.LayerNorm(width)]
    model = nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    loader, main = torch.cuda.Stream(), torch.cuda.current_stream()

    def step(number: int) -> Tensor:
        with torch.cuda.stream(loader):
            batch = torch.randn(256 + number * 997 % 3840, width, device="cuda")
        main.wait_stream(loader)
        batch.record_stream(main)
        loss = functional.mse_loss(model(batch), batch.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return measured(step, 120, computes="test driver" not in torch.cuda.get_device_name())


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.gate = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, 16, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normed = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def fsdp2() -> dict[str, Any]:
    """Rank 0 of 8 trains a 1.2B decoder at varying lengths. The other ranks are made up."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if torch.cuda.mem_get_info()[0] < 40 << 30:
        return {"skipped": "it needs 40 GiB"}
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    width, words, rng = 2048, 32000, random.Random(0)
    with torch.device("meta"):
        layers = [Layer(width, 5632) for _ in range(22)]
        model = nn.Sequential(nn.Embedding(words, width), *layers, nn.Linear(width, words, False))
    for part in *layers, model:
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())

    def step(_: int) -> Tensor:
        tokens = torch.randint(words, (4, rng.randrange(512, 4096, 8)), device="cuda")
        loss = functional.cross_entropy(model(tokens).float().flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return measured(step, 20, computes=False)


if __name__ == "__main__":
    jobs: dict[str, Callable[[], object]] = {j.__name__: j for j in (enable, empty, train, fsdp2)}
    print(json.dumps(jobs[sys.argv[1]]()), flush=True)
    # Python aborts if autograd's thread is still tidying up when it ends.
    os._exit(0)
