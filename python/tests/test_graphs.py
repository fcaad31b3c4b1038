"""Graphs, graph trees and `MemPool`, on one cache."""

import ctypes
import random
import subprocess
import threading
from pathlib import Path

import torch
from support import (
    MIB,
    ON_GPU,
    driver,
    empty,
    fill,
    filled,
    holds,
    need,
    need_two_devices,
    raises,
    since,
    slow_stream,
    taken,
    total,
)
from torch import cuda


def captured(work, **options):
    graph = cuda.CUDAGraph()
    with cuda.graph(graph, **options):
        result = work()
    return graph, result


def through_scratch(source):
    """The first bytes of `source`, after two copies that are freed."""
    return source.clone().clone()[:512].clone()


def test_graphs_of_a_pool_share_scratch_even_in_rising_order():
    source, pool = filled(60 * MIB, 7), cuda.graph_pool_handle()
    graphs = [
        captured(lambda size=size: through_scratch(source[: size * MIB]), pool=pool)
        for size in range(6, 61, 6)
    ]
    assert taken() - source.nbytes <= 1.1 * 2 * source.nbytes
    segments = cuda.memory_snapshot(pool)
    assert sum(segment["total_size"] for segment in segments) >= 2 * source.nbytes
    if since(13):
        by_pool = cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
        assert by_pool[pool]["all"]["current"] == sum(s["total_size"] for s in segments)
    for byte, (graph, result) in enumerate(graphs):
        fill(source, byte)
        graph.replay()
        assert holds(result, byte)


def test_a_dropped_graphs_memory_outlasts_its_replay_on_any_stream():
    source, target, stream = filled(8 * MIB, 1), empty(8 * MIB), slow_stream()
    graph, result = captured(lambda: target.copy_(source.clone()).clone())
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        graph.replay()
    del graph, result
    others = [filled(8 * MIB, 2) for _ in range(4)]
    cuda.current_stream().synchronize()
    stream.synchronize()
    assert holds(target, 1) and all(holds(other, 2) for other in others)
    del others
    cuda.empty_cache()
    assert taken() <= 18 * MIB


def test_a_dropped_graphs_memory_serves_a_request_that_would_fail():
    size = total() * 6 // 10
    captured(lambda: empty(size).numel())
    assert empty(size).numel() == size


def test_a_forked_stream_allocates_in_the_capture():
    source, side = filled(4 * MIB, 3), cuda.Stream()

    def work():
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            result = through_scratch(source)
        cuda.current_stream().wait_stream(side)
        return result

    graph, result = captured(work)
    with cuda.stream(side):
        others = [filled(4 * MIB, 4) for _ in range(3)]
    side.synchronize()
    graph.replay()
    assert holds(result, 3) and all(holds(other, 4) for other in others)


def test_running_out_in_a_capture_is_an_error_that_spoils_nothing():
    source, size = filled(MIB, 1), 2 * total()

    def work():
        with raises(torch.OutOfMemoryError):
            empty(size)
        return source.clone()

    graph, result = captured(work)
    graph.replay()
    assert holds(result, 1)


def test_the_cache_works_on_after_a_capture_has_failed():
    stream, source = cuda.Stream(), filled(MIB, 1)
    with raises(RuntimeError):
        captured(lambda: (source.clone(), stream.synchronize()), stream=stream)
    if not ON_GPU:
        assert "the stream is capturing" in driver("violations")
    with cuda.stream(stream):
        address = empty(64 * MIB).data_ptr()
    segments = cuda.memory_snapshot((0, 0))
    around = [s for s in segments if 0 <= address - s["address"] < s["total_size"]]
    assert [segment["segment_pool_id"] for segment in around] == [(0, 0)]
    cuda.empty_cache()
    assert taken() < 8 * MIB


def test_a_pool_that_no_graph_uses_keeps_nothing_idle():
    pool = cuda.MemPool()
    with cuda.use_mem_pool(pool):
        empty(64 * MIB)
    _kept = empty(64 * MIB)
    assert taken() == 64 * MIB


def test_a_pools_block_that_a_graph_has_seen_stays_in_the_pool():
    pool, source = cuda.MemPool(), filled(4 * MIB, 1)
    with cuda.use_mem_pool(pool):
        buffer = empty(4 * MIB)
    graph, result = captured(lambda staging=buffer: staging.copy_(source).clone())
    del buffer
    others = [filled(4 * MIB, 2) for _ in range(3)]
    graph.replay()
    assert holds(result, 1) and all(holds(other, 2) for other in others)
    del pool, graph, result, others
    cuda.empty_cache()
    assert taken() <= 6 * MIB


def test_another_pool_inside_a_capture_gets_none_of_its_scratch():
    pool, source = cuda.MemPool(), filled(4 * MIB, 1)

    def work():
        source.clone()
        with cuda.use_mem_pool(pool):
            addresses = {empty(MIB).data_ptr() for _ in range(5)}
            assert len(addresses) == 1
            return empty(4 * MIB)

    graph, state = captured(work)
    fill(state, 9)
    graph.replay()
    assert holds(state, 9)


def test_warming_up_uses_the_scratch_and_another_thread_does_not():
    pool, stream, source, others = cuda.MemPool(), cuda.Stream(), filled(8 * MIB, 1), []
    graph, _ = captured(lambda: through_scratch(source).numel(), pool=pool.id, stream=stream)

    def elsewhere():
        with cuda.stream(stream):
            others.append(filled(8 * MIB, 2))

    before = taken()
    with cuda.use_mem_pool(pool), cuda.stream(stream):
        through_scratch(source)
        assert taken() == before
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        through_scratch(source)
        graph.replay()
        assert holds(others[0], 2)


def test_a_pools_scratch_serves_no_other_stream():
    pool, first, second = cuda.MemPool(), filled(8 * MIB, 1), filled(8 * MIB, 2)
    early, _ = captured(lambda: through_scratch(first), pool=pool.id, stream=cuda.Stream())
    late, output = captured(second.clone, pool=pool.id, stream=cuda.Stream())
    with cuda.use_mem_pool(pool):
        eager = filled(8 * MIB, 3)
    late.replay()
    early.replay()
    assert holds(output, 2) and holds(eager, 3)


def test_a_warm_ups_block_returns_from_another_stream():
    pool, stream, other = cuda.MemPool(), cuda.Stream(), cuda.Stream()
    _graph = captured(lambda: empty(MIB), pool=pool.id, stream=stream)
    with cuda.use_mem_pool(pool), cuda.stream(stream):
        for _ in range(20):
            empty(32 * MIB).record_stream(other)
    assert taken() < 64 * MIB


def test_a_pool_inside_a_capture_reuses_blocks_of_other_sizes():
    pool = cuda.MemPool()

    def work():
        with cuda.use_mem_pool(pool):
            for size in range(64, 24, -1):
                empty(size * MIB)

    _graph = captured(work)
    assert taken() <= 2 * 64 * MIB


def test_a_dropped_graphs_pool_counts_its_output_until_that_goes():
    need(since(13), "this PyTorch does not count by pool")

    def reserved():
        cuda.empty_cache()
        by_pool = cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
        return by_pool[pool]["all"]["current"]

    pool = cuda.graph_pool_handle()
    output = captured(lambda: [empty(16 * MIB), empty(64 * MIB)][1], pool=pool)[1]
    assert reserved() == 64 * MIB
    del output
    assert reserved() == 0


def test_pinned_memory_that_is_dropped_during_another_gpus_capture_returns():
    need_two_devices()
    empty(MIB)
    hosts, stream = [torch.ones(MIB).pin_memory()], cuda.Stream(1)
    with cuda.stream(stream):
        _copy = hosts[0].to("cuda:1", non_blocking=True)
        captured(hosts.clear, stream=stream)
    torch._C._host_emptyCache()
    assert cuda.host_memory_stats()["allocated_bytes.current"] == 0


def test_a_pool_with_the_users_allocator_gets_its_memory_from_that():
    Path("own.c").write_text("""
        int cudaMalloc(void **, unsigned long), cudaFree(void *), live;
        void *take(unsigned long size) { void *at = 0; return live++, cudaMalloc(&at, size), at; }
        void give(void *at) { live--, cudaFree(at); }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "own.c", "-o", "own.so"], check=True)
    path = str(Path("own.so").resolve())
    live = ctypes.c_int.in_dll(ctypes.CDLL(path), "live")
    own = cuda.memory.CUDAPluggableAllocator(path, "take", "give")
    pool, _ours = cuda.MemPool(own.allocator()), empty(4 * MIB)
    with cuda.use_mem_pool(pool):
        theirs = filled(30 * MIB, 1)
    theirs.record_stream(cuda.Stream())
    assert (live.value, cuda.memory_allocated(), len(pool.snapshot())) == (1, 34 * MIB, 1)
    assert holds(theirs, 1)
    del theirs, pool
    cuda.empty_cache()
    assert (live.value, cuda.memory_reserved()) == (0, 4 * MIB)


def test_checkpoints_keep_each_path_of_a_tree_whole():
    """What graph trees do, with copies for kernels: record under any node, and replay any path."""
    rng, stream, pool = random.Random(1), cuda.Stream(), cuda.graph_pool_handle()
    sources = {byte: filled(20 * MIB, byte) for byte in range(1, 5)}
    root, _ = captured(lambda: None, pool=pool, stream=stream)
    paths = [([root], {}, torch._C._cuda_getCheckpointState(0, pool))]

    def tensor_at(address, size):
        device = torch.device("cuda:0")
        storage = torch._C._construct_storage_from_data_pointer(address, device, size)
        return empty(0).set_(storage)

    def grow(live):
        for _ in range(3):
            byte, size = rng.choice(list(sources)), rng.randrange(1, rng.choice([4096, 20 * MIB]))
            tensor = sources[byte][:size].clone().clone()
            live[tensor.data_ptr()] = tensor, byte
            if len(live) > 3:
                del live[rng.choice(list(live))]
            del tensor

    for _ in range(25):
        graphs, outputs, state = rng.choice(paths)
        live = {at: (tensor_at(at, size), byte) for at, (size, byte) in outputs.items()}
        storages = [tensor.untyped_storage()._cdata for tensor, _ in live.values()]
        torch._C._cuda_setCheckpointPoolState(0, state, [], storages)
        assert torch._C._cuda_checkPoolLiveAllocations(0, pool, set(live))
        assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, {*live, 512})
        graph, _ = captured(lambda live=live: grow(live), pool=pool, stream=stream)
        outputs = {at: (tensor.numel(), byte) for at, (tensor, byte) in live.items()}
        paths.append(([*graphs, graph], outputs, torch._C._cuda_getCheckpointState(0, pool)))
        live.clear()
    assert taken() <= (80 + 5 * 20) * MIB
    for graphs, outputs, _ in paths:
        for graph in graphs:
            graph.replay()
        assert all(holds(tensor_at(at, size), byte) for at, (size, byte) in outputs.items())


def test_graph_trees_train_on_several_shapes_and_branch():
    from torch._inductor import config, cudagraph_trees

    config.triton.slow_path_cudagraph_asserts = True
    weight = torch.randn(512, 512, device="cuda", requires_grad=True)
    options = {"backend": "cudagraphs", "dynamic": False}
    first = torch.compile(lambda x: (x @ weight).relu() @ weight, **options)
    branches = [torch.compile(f, **options) for f in (lambda x: x.sin() * 2, lambda x: x.cos() + 1)]
    for step in range(18):
        torch.compiler.cudagraph_mark_step_begin()
        hidden = first(torch.randn(2048 * (1 + step % 3), 512, device="cuda"))
        branches[step >= 9](hidden).sum().backward()
        weight.grad = None
    manager = cudagraph_trees.get_manager(0, False)
    assert manager.debug_checkpointing_counter > 0
    assert manager.path_state == cudagraph_trees.ExecutionState.EXECUTION


def test_pinned_memory_that_a_graph_copies_outlasts_the_graph():
    target, host = empty(MIB), torch.full([MIB], 1, dtype=torch.uint8).pin_memory()
    graph, _ = captured(lambda source=host: target.copy_(source, non_blocking=True))
    del host
    torch._C._host_emptyCache()
    others = [torch.full([MIB], 2, dtype=torch.uint8).pin_memory() for _ in range(3)]
    graph.replay()
    assert holds(target, 1)
    del graph, others
    torch._C._host_emptyCache()
    assert cuda.host_memory_stats()["allocated_bytes.current"] == 0
