"""The jobs. Each yields at the end of a step. Their weights are never filled in."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle
from random import Random

import torch
from models import Cache, Shape, VisionTransformer, decoder, next_token, token_loss
from torch import Tensor, cuda, distributed, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

Steps = Iterator[None]

DEEP_1B = Shape(width=2048, hidden=5632, layers=22, heads=16, vocabulary=32000)
WIDE_1B = Shape(width=2048, hidden=8192, layers=16, heads=32, vocabulary=128256)
LLAMA_3B = Shape(width=3072, hidden=8192, layers=24, heads=24, vocabulary=32000)
LLAMA_7B = Shape(width=4096, hidden=11008, layers=32, heads=32, vocabulary=32000)


def half_decoder(shape: Shape) -> nn.Sequential:
    return decoder(shape).bfloat16().to_empty(device="cuda")


def random_tokens(shape: Shape, batch: int, length: int) -> Tensor:
    return torch.randint(shape.vocabulary, (batch, length), device="cuda")


def hand_over(tensor: Tensor, source: cuda.Stream) -> Tensor:
    """Makes a tensor that `source` computes safe to use on the current stream."""
    cuda.current_stream().wait_stream(source)
    tensor.record_stream(cuda.current_stream())
    return tensor


def fsdp2_train(random: Random) -> Steps:
    """FSDP2 gathers weights and scatters gradients on streams of its own. This is rank 0 of 8."""
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    model = decoder(DEEP_1B)
    for part in [*model[1:-1], model]:
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(20):
        tokens = random_tokens(DEEP_1B, 4, random.randrange(512, 4096, 8))
        loss = nn.functional.cross_entropy(model(tokens).float().flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        yield


def prefetch(batches: Iterable[tuple[int, int]], stream: cuda.Stream) -> Iterator[list[Tensor]]:
    """Uploads and normalises each (count, side) batch of images while the one before is in use."""
    ahead: list[Tensor] = []
    for count, side in batches:
        ready = [hand_over(tensor, stream) for tensor in ahead]
        pixels = torch.empty(count, side, side, 3, dtype=torch.uint8, pin_memory=True)
        labels = torch.zeros(count, dtype=torch.long, pin_memory=True)
        with cuda.stream(stream):
            images = (pixels.cuda(non_blocking=True).float() - 114.0) / 58.0
            ahead = [images, labels.cuda(non_blocking=True)]
        if ready:
            yield ready
    yield [hand_over(tensor, stream) for tensor in ahead]


def ddp_prefetch(_: Random) -> Steps:
    """Three short epochs, each at a higher resolution and followed by validation."""
    # What a rank allocates does not depend on how many there are.
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    with torch.device("meta"):
        model = VisionTransformer()
    model = nn.parallel.DistributedDataParallel(model.to_empty(device="cuda"), init_sync=False)
    optimizer, stream = torch.optim.AdamW(model.parameters()), cuda.Stream()
    yield
    for side in (160, 192, 224):
        for images, labels in prefetch([(128, side)] * 5 + [(72, side)], stream):
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            yield
        # The host runs ahead here, so each batch is freed before the device has read it.
        correct = torch.zeros((), dtype=torch.long, device="cuda")
        for images, labels in prefetch([(512, 224)] * 4, stream):
            with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
                correct += (model(images).argmax(-1) == labels).sum()
        correct.item()
        yield


class Stage:
    """Some layers of a pipeline, with their stream and the micro-batches that are in them."""

    def __init__(self, layers: nn.Sequential) -> None:
        self.layers, self.stream = layers, cuda.Stream()
        self.in_flight: deque[tuple[Tensor, Tensor]] = deque()

    def forward(self, x: Tensor, source: cuda.Stream, targets: Tensor | None) -> Tensor:
        with cuda.stream(self.stream):
            x = hand_over(x, source).detach().requires_grad_(x.is_floating_point())
            y = self.layers(x)
            if targets is not None:
                y = token_loss(y, hand_over(targets, cuda.default_stream()))
        self.in_flight.append((x, y))
        return y

    def backward(self, gradient: Tensor | None, source: cuda.Stream) -> Tensor | None:
        x, y = self.in_flight.popleft()
        with cuda.stream(self.stream):
            y.backward(None if gradient is None else hand_over(gradient, source))
        return x.grad


def pipeline_stages(random: Random) -> Steps:
    """Four stages share a device, on a stream each: one forward, then one backward, in turn."""
    model, micro_batches = half_decoder(LLAMA_3B), 6
    stages = [Stage(model[a:b]) for a, b in [(0, 7), (7, 13), (13, 19), (19, 26)]]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    yield
    for _ in range(7):
        length = random.randrange(512, 2049, 64)
        batches = [random_tokens(LLAMA_3B, 2, length) for _ in range(micro_batches)]
        inputs: dict[int, Tensor] = dict(enumerate(batches))
        gradients: dict[int, Tensor | None] = {}
        streams = [
            cuda.default_stream(),
            *(stage.stream for stage in stages),
            cuda.default_stream(),
        ]
        for tick in range(micro_batches + 2 * len(stages) - 2):
            for index, stage in enumerate(stages):
                ahead, behind = tick - index, tick + index - 2 * len(stages) + 2
                if 0 <= ahead < micro_batches:
                    targets = batches[ahead] if stage is stages[-1] else None
                    inputs[ahead] = stage.forward(inputs[ahead], streams[index], targets)
                if 0 <= behind < micro_batches:
                    gradients[behind] = stage.backward(gradients.get(behind), streams[index + 2])
        for stage in stages:
            cuda.current_stream().wait_stream(stage.stream)
        optimizer.step()
        cuda.synchronize()
        optimizer.zero_grad()
        yield


def graph_server(random: Random) -> Steps:
    """Prompts take turns on four streams, two at a time; graphs in one pool decode the rest."""
    torch.set_grad_enabled(False)
    model, slots, context = half_decoder(LLAMA_7B), 8, 4096
    size = (2, slots, LLAMA_7B.heads, context, LLAMA_7B.width // LLAMA_7B.heads)
    kept = {layer: torch.empty(size, dtype=torch.bfloat16, device="cuda") for layer in model[1:-1]}
    tokens = random_tokens(LLAMA_7B, slots, 1)
    position = torch.zeros(1, dtype=torch.long, device="cuda")

    def append(layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = kept[layer][:, : len(k)]
        return keys.index_copy_(2, position, k), values.index_copy_(2, position, v)

    def fill(first: int) -> Cache:
        def cache(layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = kept[layer][:, first : first + len(k), :, : k.size(2)]
            keys.copy_(k), values.copy_(v)
            return k, v

        return cache

    graphs, pool = {}, cuda.graph_pool_handle()
    for batch in (8, 4, 2, 1):
        next_token(model, tokens[:batch], append)  # warms up
        graphs[batch] = cuda.CUDAGraph()
        with cuda.graph(graphs[batch], pool):
            tokens[:batch] = next_token(model, tokens[:batch], append)
    yield

    def admit(slot: int, stream: cuda.Stream) -> cuda.Stream:
        length = min(int(random.lognormvariate(7.0, 0.9)) + 1, context - 64)
        stream.wait_stream(cuda.default_stream())
        with cuda.stream(stream):
            prompts = random_tokens(LLAMA_7B, 2, length)
            first = next_token(model, prompts, fill(slot))
        tokens[slot : slot + 2] = hand_over(first, stream)
        return stream

    streams = cycle([cuda.Stream() for _ in range(4)])
    for _ in range(28):
        running: deque[cuda.Stream] = deque()
        batch = random.choice((2, 4, 8))
        for slot in range(0, batch, 2):
            if len(running) == 2:
                running.popleft().synchronize()
            running.append(admit(slot, next(streams)))
        for _ in range(8):
            graphs[batch].replay()
            tokens[:batch].clone().tolist()
        yield


def generate(model: nn.Sequential, tokens: Tensor, count: int) -> Tensor:
    """Adds tokens to prompts, with a cache that is copied as it grows."""
    kept: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def cache(layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = kept.get(layer, (k[:, :, :0], v[:, :, :0]))
        kept[layer] = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return kept[layer]

    new = tokens
    for _ in range(count):
        new = next_token(model, new, cache)
        tokens = torch.cat([tokens, new], 1)
        (new == 0).all().item()  # as when looking for the end of the text
    return tokens


def generate_train(random: Random) -> Steps:
    """Generates on one stream and trains on another. Every third round empties the cache."""
    policy, reference = half_decoder(WIDE_1B), half_decoder(WIDE_1B)
    optimizer, stream = torch.optim.AdamW(policy.parameters(), fused=True), cuda.Stream()
    yield
    for turn in range(1, 9):
        stream.wait_stream(cuda.default_stream())
        with torch.no_grad(), cuda.stream(stream):
            prompts = random_tokens(WIDE_1B, 48, random.randrange(256, 1025))
            samples = generate(policy, prompts, random.randrange(8, 17))
        stream.synchronize()
        for tokens in hand_over(samples, stream)[:16].split(8):
            with torch.no_grad():
                before = token_loss(reference(tokens), tokens, "none")
            (before - token_loss(policy(tokens), tokens, "none")).exp().mean().backward()
        norm = nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()
        if turn % 3 == 0:
            cuda.empty_cache()
        yield


JOBS: dict[str, Callable[[Random], Steps]] = {
    "fsdp2-train": fsdp2_train,
    "ddp-prefetch": ddp_prefetch,
    "pipeline-stages": pipeline_stages,
    "graph-server": graph_server,
    "generate-train": generate_train,
}
