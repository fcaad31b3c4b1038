"""What is ours alone: shared streams, statistics, reports, steps, and host memory."""

import ctypes
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import torch
from support import (
    GIB,
    MIB,
    batch,
    driver,
    empty,
    filled,
    holds,
    mlp,
    need,
    need_two_devices,
    python,
    raises,
    since,
    slow_stream,
    taken,
    total,
)
from torch import cuda
from torch.cuda import _memory_viz

import millpond.torch
from millpond import _c
from millpond.torch import _build, _report, _steps


def churn(seed, streams, steps):
    """Tensors of many sizes that come, pass to other streams and go. Yields the live ones."""
    rng, live = random.Random(seed), []
    for _ in range(steps):
        stream = rng.choice(streams)
        with cuda.stream(stream):
            if live and rng.random() < 0.3:
                source, byte, owner = rng.choice(live)
                stream.wait_stream(owner)
                source.record_stream(stream)
                live.append((source.clone(), byte, stream))
                del source
            else:
                byte = rng.randrange(1, 256)
                size = rng.randrange(1, rng.choice([4096, MIB, 12 * MIB]))
                live.append((filled(size, byte), byte, stream))
        if len(live) > 12:
            del live[rng.randrange(len(live))]
        if rng.random() < 0.1:
            rng.choice(streams).synchronize()
        yield live


def test_no_byte_is_lost_among_late_streams_and_the_statistics_are_exact():
    streams = [cuda.current_stream(), cuda.Stream(), cuda.Stream(), slow_stream()]
    for step, live in enumerate(churn(1, streams, 400)):
        stats = cuda.memory_stats()
        assert stats["requested_bytes.all.current"] == sum(tensor.nbytes for tensor, *_ in live)
        assert stats["reserved_bytes.all.current"] == taken()
        assert all(tensor.data_ptr() % 512 == 0 for tensor, *_ in live)
        tensor, byte, stream = live[step % len(live)]
        if step % 5 == 0:
            with cuda.stream(stream):
                assert holds(tensor, byte)
            assert sum(segment["total_size"] for segment in cuda.memory_snapshot()) == taken()
        del tensor
        if step % 150 == 149:
            cuda.empty_cache()


def test_streams_that_take_turns_share_one_memory():
    for stream in [cuda.Stream() for _ in range(12)] * 2:
        with cuda.stream(stream):
            empty(256 * MIB)
        stream.synchronize()
    assert taken() == 256 * MIB


def test_idle_pages_from_all_over_serve_a_large_tensor():
    tensors = [filled(16 * MIB, 1) for _ in range(6)]
    del tensors[::2]
    large = filled(48 * MIB, 2)
    assert taken() == 96 * MIB
    assert holds(large, 2) and all(holds(tensor, 1) for tensor in tensors)
    assert large.data_ptr() in {segment["address"] for segment in cuda.memory_snapshot()}


def test_another_devices_default_stream_can_be_recorded():
    need_two_devices()
    source, target = filled(MIB, 1, 1), empty(MIB)
    cuda.synchronize(1)
    cudart = ctypes.CDLL(None)
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (target, source)]
    size = ctypes.c_size_t(MIB)
    assert cudart.cudaMemcpyPeerAsync(pointers[0], 0, pointers[1], 1, size, None) == 0
    source.record_stream(cuda.default_stream(0))
    del source
    assert holds(filled(MIB, 2, 1), 2) and holds(target, 1)


def test_a_hit_makes_no_driver_call():
    with cuda.stream(cuda.Stream()):
        empty(MIB)
        before = driver("calls")
        for _ in range(10):
            empty(MIB)
        after = driver("calls")
    # PyTorch itself asks whether the device has a context.
    ours = re.compile(r"^cu(?!da|DevicePrimaryCtxGetState).*", re.MULTILINE)
    assert ours.findall(after) == ours.findall(before)


def test_a_device_that_is_not_used_gets_no_context():
    need_two_devices()
    empty(MIB)
    cuda.memory_stats(1), cuda.reset_peak_memory_stats(1), cuda.memory._snapshot()
    cuda.empty_cache()
    assert not torch._C._cuda_hasPrimaryContext(1)


def test_the_error_explains_itself_and_observers_may_call_back():
    seen, _kept = [], empty(GIB)
    torch._C._cuda_attach_out_of_memory_observer(
        lambda *all: seen.append((all[:2], cuda.memory_allocated()))
    )
    with raises(torch.OutOfMemoryError, "live 1 GiB in 1 block", "_record_memory_history"):
        empty(2 * total())
    assert seen == [((0, 2 * total()), GIB)]
    with raises(torch.OutOfMemoryError):
        empty(1 << 62)


def test_a_fraction_does_not_lift_the_limit_of_the_settings():
    os.environ["MILLPOND_CONF"] = "limit=64MiB"
    cuda.set_per_process_memory_fraction(0.9)
    with raises(torch.OutOfMemoryError, "limit of 64 MiB"):
        empty(66 * MIB)


def test_running_out_with_history_on_gives_a_report():
    cuda.memory._record_memory_history(stacks="python")
    pages = set()
    for _ in range(2):
        with raises(torch.OutOfMemoryError) as caught:
            _kept = [torch.empty(total() // 4, dtype=torch.uint8, device="cuda") for _ in range(5)]
        pages.add(re.search(r"A report on what is live: (\S+\.html)", str(caught[0]))[1])
    [page] = pages
    assert "test_memory.py" in Path(page).read_text() and "earlier" not in str(caught[0])
    _report.ALLOWANCE_SECONDS = _report.SHARE_OF_TIME = 0
    with raises(torch.OutOfMemoryError, page, "of an earlier error"):
        empty(2 * total())


def test_an_interrupt_during_the_report_reaches_the_program():
    def interrupt(event, _):
        if event == "subprocess.Popen":
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    cuda.memory._record_memory_history(stacks="python")
    sys.addaudithook(interrupt)
    with raises(KeyboardInterrupt):
        try:
            empty(2 * total())
        finally:
            empty(MIB)


def test_a_snapshot_opens_in_pytorchs_viewer_and_in_our_report():
    cuda.memory._record_memory_history(stacks="python")
    *_, _live = churn(2, [cuda.current_stream(), cuda.Stream()], 200)
    cuda.memory._dump_snapshot("snapshot.pickle")
    snapshot = cuda.memory._snapshot()
    assert "churn" in _memory_viz.trace(snapshot) + str(snapshot["segments"])
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "<html>" in _memory_viz.trace_plot(snapshot)
    sign = {"segment_map": 1, "segment_unmap": -1}
    assert (
        sum(sign.get(e["action"], 0) * e["size"] for e in snapshot["device_traces"][0]) == taken()
    )
    said = subprocess.check_output([_c.program(), "report", "snapshot.pickle"], text=True)
    assert "support.py" in said, said


def test_history_keeps_its_bounds_and_its_notes():
    cuda.memory._record_memory_history(
        stacks="python", max_entries=3, skip_actions=["free_requested"]
    )
    cuda.memory._set_memory_metadata("loading")
    for _ in range(5):
        empty(MIB)
    events = [e for e in cuda.memory._snapshot()["device_traces"][0] if e["action"] != "snapshot"]
    assert [event["action"] for event in events] == ["free_completed", "alloc", "free_completed"]
    assert {event["user_metadata"] for event in events} == {"loading"}
    cuda.memory._record_memory_history(None)
    assert not cuda.memory._snapshot()["device_traces"][0]


def test_a_trace_tracker_sees_every_event_with_history_off():
    Path("tracker.cpp").write_text("""
        #include <c10/cuda/CUDACachingAllocator.h>
        extern "C" [[gnu::visibility("default")]] void track(long* bytes) {
          c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(
              [=](const auto& entry) { bytes[entry.action_] += entry.size_; });
        }
    """)
    command = _build.command("cuda", Path("tracker.so"))
    subprocess.run(["tracker.cpp" if w.endswith(".cpp") else w for w in command], check=True)
    cuda.init()
    bytes_by_action = (ctypes.c_long * 16)()
    ctypes.CDLL("./tracker.so").track(bytes_by_action)
    empty(3 * MIB)
    cuda.empty_cache()
    assert bytes_by_action[:7] == [3 * MIB] * 3 + [0, 0] + [4 * MIB] * 2


def test_caching_can_be_switched_off():
    cached = empty(4 * MIB)
    cuda.caching_allocator_enable(False)
    empty(64 * MIB), cuda.caching_allocator_delete(cuda.caching_allocator_alloc(MIB))
    del cached
    assert (taken(), cuda.memory_allocated()) == (4 * MIB, 0)


def test_the_optimizer_marks_steps():
    script = """if True:
        import torch
        torch.autograd.set_multithreading_enabled(False)
        model = torch.nn.Linear(8, 8).cuda()
        optimizers = [torch.optim.SGD([parameter]) for parameter in model.parameters()]
        for _ in range(5):
            model(torch.ones(8, device="cuda")).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    """
    python("-c", script, MILLPOND_CONF="record=job.csv")
    assert len(re.findall("^step,", Path("job.csv").read_text(), re.MULTILINE)) == 5


def test_an_optimizer_takes_over_the_marking_from_one_that_has_stopped():
    marks, [early, late] = [], [torch.optim.SGD(mlp().parameters()) for _ in range(2)]
    steps = _steps.Steps(lambda: marks.append(turn))
    for turn, optimizer in enumerate([early, late, early, late, late, late]):  # noqa: B007
        steps.after_step(optimizer)
    assert marks == [0, 2, 4, 5]


def test_a_compiled_optimizer_is_not_broken_up_to_mark_a_step():
    model, marks = mlp(), []
    _steps.mark_with(lambda: marks.append(1))
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    model(batch()).sum().backward()
    optimizer.step()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert marks == [1]


def test_pinned_memory_is_not_rounded_to_a_power_of_two():
    pinned = torch.empty(33 * MIB, dtype=torch.uint8, pin_memory=True)
    stats = cuda.init() or cuda.host_memory_stats()
    assert (stats["active_bytes.current"], stats["allocated_bytes.current"]) == (33 * MIB, 34 * MIB)
    del pinned
    torch._C._host_emptyCache()
    stats = cuda.host_memory_stats()
    assert (stats["allocated_bytes.current"], stats["num_host_alloc"], stats["num_host_free"]) == (
        0,
        1,
        1,
    )


def test_a_copy_from_a_view_of_pinned_memory_keeps_it():
    stream, host = slow_stream(), torch.full([MIB], 1, dtype=torch.uint8).pin_memory()
    with cuda.stream(stream):
        copy = torch.from_numpy(host.numpy()[4096:]).cuda(non_blocking=True)
    del host
    torch.full([MIB], 2, dtype=torch.uint8).pin_memory()
    stream.synchronize()
    assert holds(copy, 1)


def test_a_forked_worker_reads_pinned_memory():
    rows = torch.arange(512.0).view(64, 8).pin_memory()
    assert torch.equal(torch.cat(list(torch.utils.data.DataLoader(rows, 8, num_workers=1))), rows)


def test_a_host_memory_pool_keeps_its_own_blocks():
    need(since(16), "this PyTorch has no HostMemPool")
    pool = cuda.HostMemPool()
    with cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        address = torch.empty(MIB, pin_memory=True).data_ptr()
    assert torch.empty(MIB, pin_memory=True).data_ptr() != address
    with cuda.use_mem_pool(pool):
        assert torch.empty(MIB, pin_memory=True).data_ptr() == address


def test_large_cpu_tensors_come_from_a_pool_on_request():
    import resource

    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(4):
            torch.ones(64 * MIB, dtype=torch.uint8)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    convolution, image = torch.nn.Conv2d(8, 8, 3), torch.randn(8, 8, 96, 96)
    expected = convolution(image)
    millpond.torch.enable(cpu=True)
    assert torch.equal(convolution(image), expected)
    faults()
    assert faults() < 64 and millpond.torch.is_enabled("cpu")
    before = resident()
    millpond.torch.empty_cpu_cache()
    assert before - resident() >= 60 * MIB
    loader = torch.utils.data.DataLoader(image, 4, num_workers=2)
    assert torch.equal(torch.cat(list(loader)), image)
    with raises(RuntimeError, "DefaultCPUAllocator"):
        torch.empty(1 << 60, dtype=torch.uint8)
