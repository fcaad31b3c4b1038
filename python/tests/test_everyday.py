"""Everyday uses of memory. These run on PyTorch's own allocator too, with the same assertions."""

import torch
from support import (
    GIB,
    MIB,
    ON_GPU,
    ON_MILLPOND,
    batch,
    driver,
    empty,
    fill,
    filled,
    holds,
    mlp,
    need_two_devices,
    raises,
    slow_stream,
    taken,
    total,
    train,
)
from torch import cuda, nn

SIZE = 30 * MIB


def test_training():
    train(mlp(), batch())
    assert cuda.get_allocator_backend() == ("millpond" if ON_MILLPOND else "native")


def test_a_transformer_under_autocast():
    layer = nn.TransformerEncoderLayer(256, 4, batch_first=True).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        train(layer, torch.randn(4, 128, 256, device="cuda"))


def test_item():
    assert torch.tensor([1.5, 2.5]).cuda()[1].item() == 2.5


def test_memory_allocated():
    _kept = empty(SIZE), empty(1)
    assert cuda.memory_allocated() == SIZE + 512


def test_max_memory_allocated():
    empty(SIZE)
    assert (cuda.memory_allocated(), cuda.max_memory_allocated()) == (0, SIZE)


def test_memory_reserved():
    _kept = empty(SIZE)
    assert cuda.memory_reserved() == taken() == SIZE


def test_memory_stats():
    _kept = empty(SIZE - 1), empty(1000)
    empty(MIB)
    stats = cuda.memory_stats()
    fields = "current", "peak", "allocated", "freed"
    for key, expected in {
        "allocation.all": (2, 3, 3, 1),
        "active.small_pool": (1, 2, 2, 1),
        "allocated_bytes.large_pool": (SIZE, SIZE, SIZE, 0),
        "active_bytes.small_pool": (1024, 1024 + MIB, 1024 + MIB, MIB),
        "requested_bytes.all": (SIZE + 999, SIZE + 999 + MIB, SIZE + 999 + MIB, MIB),
        "reserved_bytes.all": (SIZE + 2 * MIB, SIZE + 2 * MIB, SIZE + 2 * MIB, 0),
    }.items():
        assert tuple(stats[f"{key}.{field}"] for field in fields) == expected, key
    assert stats["num_device_alloc"] == stats["segment.all.current"] > 0
    assert stats["num_ooms"] == stats["num_alloc_retries"] == stats["num_device_free"] == 0


def test_memory_summary():
    _kept = empty(SIZE)
    assert "| Allocated memory      |  30720 KiB |  30720 KiB |" in cuda.memory_summary()


def test_resetting_statistics():
    empty(SIZE)
    cuda.reset_peak_memory_stats()
    assert (cuda.max_memory_allocated(), cuda.max_memory_reserved()) == (0, SIZE)
    cuda.reset_accumulated_memory_stats()
    assert not any(
        n for key, n in cuda.memory_stats().items() if key.endswith((".freed", "_alloc"))
    )


def test_accelerator_statistics():
    _kept = empty(SIZE)
    assert torch.accelerator.memory_allocated() == SIZE


def test_accelerator_empty_cache():
    empty(GIB)
    torch.accelerator.empty_cache()
    assert taken() == 0


def test_mem_get_info():
    before = cuda.mem_get_info()[0]
    _kept = empty(SIZE)
    used = before - cuda.mem_get_info()[0]
    assert used >= SIZE if ON_GPU else used == SIZE


def test_the_memory_fraction():
    cuda.set_per_process_memory_fraction(0.25)
    assert cuda.get_per_process_memory_fraction() == 0.25
    empty(total() // 5)
    with raises(torch.OutOfMemoryError):
        empty(total() // 3)
    cuda.set_per_process_memory_fraction(1.0)
    empty(total() // 3)


def test_out_of_memory():
    empty(GIB)
    with raises(torch.OutOfMemoryError) as caught:
        empty(total() + GIB)
    assert str(caught[0]).startswith("CUDA out of memory. Tried to allocate ")
    assert taken() == 0
    assert empty(GIB).numel() == GIB and cuda.memory_stats()["num_ooms"] == 1


def test_out_of_memory_in_backward():
    class Greedy(torch.autograd.Function):
        forward = staticmethod(lambda _, tensor: tensor.clone())
        backward = staticmethod(lambda *_: empty(total() + GIB))

    with raises(torch.OutOfMemoryError):
        Greedy.apply(torch.ones(1, device="cuda", requires_grad=True)).backward()
    train(mlp(), batch())


def test_cudnn():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)
    train(nn.Sequential(*layers).cuda(), torch.randn(8, 3, 64, 64, device="cuda"))


def test_cudnn_benchmark():
    torch.backends.cudnn.benchmark = True
    test_cudnn()


def test_a_graphs_scratch_is_its_own():
    source, graph = filled(MIB, 1), cuda.CUDAGraph()
    with cuda.graph(graph):
        result = source.clone().clone()
    others = [filled(MIB, 2) for _ in range(4)]
    fill(source, 3)
    graph.replay()
    assert holds(result, 3) and all(holds(other, 2) for other in others)


def test_frees_inside_a_capture():
    stream, graph = cuda.Stream(), cuda.CUDAGraph()
    with cuda.stream(stream):
        own = empty(64 * MIB)
    recorded = empty(64 * MIB)
    recorded.record_stream(stream)
    with cuda.graph(graph, stream=stream):
        own.zero_()
        del own, recorded
    empty(64 * MIB), empty(GIB)
    cuda.empty_cache()
    assert taken() <= 2 * MIB


def test_graphed_callables():
    train(cuda.make_graphed_callables(mlp(), (batch(),)), batch())


def test_graph_trees():
    from torch._inductor.cudagraph_trees import ExecutionState, get_manager

    compiled = torch.compile(mlp(), backend="cudagraphs")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            compiled(batch())
    assert get_manager(0, False).path_state == ExecutionState.EXECUTION


def test_a_memory_pool():
    pool, _outside = cuda.MemPool(), empty(MIB)
    with cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        inside = empty(SIZE)
    [segment] = pool.snapshot()
    assert (segment["address"], segment["allocated_size"]) == (inside.data_ptr(), SIZE)


def test_history():
    cuda.memory._record_memory_history(stacks="python")
    kept, freed = empty(SIZE).requires_grad_(False), empty(MIB).data_ptr()
    snapshot = cuda.memory._snapshot()
    events = [e for e in snapshot["device_traces"][0] if not e["action"].startswith("s")]
    assert [(event["action"], event["addr"], event["size"]) for event in events] == [
        ("alloc", kept.data_ptr(), SIZE),
        ("alloc", freed, MIB),
        ("free_requested", freed, MIB),
        ("free_completed", freed, MIB),
    ]
    assert len(snapshot["device_traces"][0]) <= len(events) + 3
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    [live] = [block for block in blocks if block["state"] == "active_allocated"]
    for frames in live["frames"], events[0]["frames"]:
        assert [frame["name"] for frame in frames[:2]] == ["empty", "test_history"]


def test_the_profiler():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        _kept = empty(SIZE)
    assert max(event.device_memory_usage for event in profile.events()) == SIZE


def test_a_second_device():
    need_two_devices()
    assert holds(filled(SIZE, 5).to("cuda:1").to("cuda:0"), 5)
    assert cuda.current_device() == 0


def test_one_kernel_on_two_devices_memory():
    need_two_devices()
    source = torch.empty(4096, 4096, device="cuda:0")
    target = torch.empty(4096, 4096, device="cuda:1", dtype=torch.half)
    target.copy_(source.t())
    later = empty(SIZE, 1)
    # PyTorch's own memory is not mapped, so the context's setting covers it.
    for address in target.data_ptr(), later.data_ptr() + SIZE - 1:
        assert driver(f"open-to {address}").split() == (["0", "1"] if ON_MILLPOND else [])


def test_the_current_device_is_kept():
    need_two_devices()
    _here, there = empty(SIZE), empty(SIZE, 1)
    there.record_stream(cuda.Stream(1))
    del there
    assert cuda.current_device() == 0
    cuda.empty_cache()
    assert cuda.current_device() == 0 and cuda.memory_reserved(1) == 0


def test_record_stream():
    stream, source, copy = slow_stream(), filled(SIZE, 1), empty(SIZE)
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        copy.copy_(source)
    source.record_stream(stream)
    del source
    assert cuda.memory_stats()["active_bytes.all.current"] == 2 * SIZE or ON_GPU
    assert holds(filled(SIZE, 2), 2)
    stream.synchronize()
    assert holds(copy, 1)
    cuda.empty_cache()
    assert cuda.memory_stats()["active_bytes.all.current"] == SIZE


def test_empty_cache():
    empty(GIB)
    assert taken() == GIB
    cuda.empty_cache()
    assert taken() == cuda.memory_reserved() == 0


def test_pinned_memory():
    stream = slow_stream()
    with cuda.stream(stream):
        copy = torch.full([MIB], 1, dtype=torch.uint8).pin_memory().cuda(non_blocking=True)
    assert torch.full([MIB], 2, dtype=torch.uint8).pin_memory().is_pinned()
    stream.synchronize()
    assert holds(copy, 1)


def test_raw_allocation():
    address = cuda.caching_allocator_alloc(MIB)
    assert cuda.memory_allocated() == MIB
    cuda.caching_allocator_delete(address)
    assert cuda.memory_allocated() == 0


def test_a_data_loaders_forked_workers():
    _kept, rows = empty(SIZE), torch.arange(512.0).view(64, 8)
    loader = torch.utils.data.DataLoader(rows, 8, num_workers=2, pin_memory=True)
    assert torch.equal(torch.cat([part.cuda().cpu() for part in loader]), rows)


def test_ddp_over_nccl():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    train(nn.parallel.DistributedDataParallel(mlp(), init_sync=False), batch())
