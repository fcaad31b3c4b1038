"""Tensors that pass between processes, and kernels that reach another GPU."""

import ctypes
import os
import threading
import time

import torch
from support import (
    MIB,
    ON_GPU,
    check_driver,
    driver,
    empty,
    fill,
    filled,
    holds,
    need_two_devices,
    raises,
    slow_stream,
    taken,
)
from test_graphs import captured, through_scratch
from test_pausing import stitched_weights
from torch import cuda, multiprocessing
from torch.multiprocessing.reductions import reduce_tensor

import millpond
from millpond.torch import pause, resume, tag, tag_stats


def obey(inbox, outbox, *held):
    """Answers each function that it is sent with its result, given what it holds."""
    held = list(held)
    for call, arguments in iter(inbox.get, None):
        try:
            answer = call(held, *arguments)
        except Exception as error:  # noqa: BLE001
            answer = error.with_traceback(None)
        del arguments
        outbox.put(answer)
        del answer
    check_driver()


class Other:
    """Another process. One that is forked must be made before CUDA starts."""

    def __init__(self, *held, method="fork"):
        context = multiprocessing.get_context(method)
        self.inbox, self.outbox = context.Queue(), context.Queue()
        self.process = context.Process(
            target=obey, args=(self.inbox, self.outbox, *held), daemon=True
        )
        self.process.start()

    def __call__(self, call, *arguments):
        self.inbox.put((call, arguments))
        answer = self.outbox.get(timeout=120)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def end(self):
        self.inbox.put(None)
        self.process.join()
        assert self.process.exitcode == 0

    def kill(self):
        self.process.kill()
        self.process.join()


def take(held, *tensors):
    held.extend(tensors)


def forget(held):
    held.clear()


def has(held, byte):
    return holds(held[-1], byte)


def write(held, byte):
    fill(held[-1], byte)
    cuda.synchronize()


def make(_, size, byte):
    return filled(size, byte)


def live(name):
    return tag_stats()[name]["allocated"]


def soon(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_tensor_sent_through_a_queue_shows_writes_both_ways():
    other = Other()
    weights, pool = stitched_weights(), cuda.MemPool()
    with cuda.use_mem_pool(pool):
        pooled = filled(MIB, 5)
    with tag("shareable"):
        own = filled(1000, 5)
    for tensor in weights[4], weights[4][3 * MIB + 1 : 20 * MIB], empty(999), pooled, own:
        other(take, fill(tensor, 5))
        assert other(has, 5)
        other(write, 6)
        assert holds(tensor, 6)
        fill(tensor, 7)
        cuda.synchronize()
        assert other(has, 7)
        other(forget)
    assert all(holds(weight, byte) for byte, weight in enumerate(weights[:4], 1))
    other(take, empty(0))
    other.end()


def test_a_worker_that_is_not_on_millpond_is_spawned_with_a_tensor():
    os.environ["MILLPOND_ENABLE"] = "0"
    tensor = filled(4 * MIB, 1)
    other = Other(tensor, method="spawn")
    assert other(backend) == "native" and other(has, 1)
    other(write, 2)
    assert holds(tensor, 2)
    if cuda.device_count() > 1:
        other(increment_from_a_peer)
        assert tensor[:2].tolist() == [3, 2]
    with tag("sent"):
        other(take, filled(MIB, 1))
    other(drop_on_a_thread_during_a_capture)
    soon(lambda: live("sent") == 0)
    other.end()


def increment_from_a_peer(held):
    torch.empty(8, dtype=torch.half, device="cuda:1").copy_(empty(8))
    increment_from(1, held[0])


def drop_on_a_thread_during_a_capture(held):
    source, thread = filled(MIB, 3), threading.Thread(target=held.pop)
    graph, result = captured(lambda: (thread.start(), thread.join(), source.clone())[-1])
    graph.replay()
    assert holds(result, 3)


def backend(_):
    return cuda.get_allocator_backend()


def test_the_receiver_sees_work_that_was_only_queued_even_for_a_storage_that_it_has():
    other = Other()
    with cuda.stream(slow_stream()):
        tensor = empty(4 * MIB)
        for byte in 1, 2:
            source = filled(4 * MIB, byte)
            other(take, tensor.copy_(source))
            assert other(has, byte)
    assert other(shares_storage)
    other.end()


def shares_storage(held):
    return held[0].data_ptr() == held[1].data_ptr()


def test_a_block_is_kept_from_its_sending_until_the_last_receiver_lets_go_or_dies():
    first, second = Other(), Other()
    with tag("sent"):
        tensor = filled(8 * MIB, 1)
        letters = [reduce_tensor(tensor) for _ in range(2)]
        del tensor
        cuda.empty_cache()
        filled(8 * MIB, 0xEE)
    first(open_letter, *letters[0])
    first(forget)
    second(open_letter, *letters[1])
    assert second(has, 1) and live("sent") == 8 * MIB
    second.kill()
    soon(lambda: live("sent") == 0)
    cuda.empty_cache()
    assert taken() == 0
    with raises(millpond.Error, "stale"):
        first(open_letter, *letters[0])
    first.end()


def open_letter(held, rebuild, arguments):
    held.append(rebuild(*arguments))


def test_a_mempool_does_not_reuse_what_another_process_has():
    other, pool = Other(), cuda.MemPool()
    with cuda.use_mem_pool(pool):
        tensor = filled(4 * MIB, 1)
    # After a capture, the pool keeps its freed blocks for itself.
    source = empty(MIB)
    graph, _ = captured(lambda: through_scratch(source))
    other(take, tensor)
    del tensor
    with cuda.use_mem_pool(pool):
        assert holds(filled(4 * MIB, 0xEE), 0xEE)
    graph.replay()
    assert other(has, 1)
    other.end()


def test_a_tensor_outlives_its_sender():
    other = Other()
    tensor = other(make, 4 * MIB, 1)
    other.kill()
    assert holds(tensor, 1) and holds(fill(tensor, 2), 2)
    assert cuda.memory_reserved() == 0
    with raises(millpond.Error, "send a clone"):
        reduce_tensor(tensor)
    del tensor
    assert ON_GPU or "mappings" not in driver("leaks")


def descriptors(_):
    return len(os.listdir("/proc/self/fd"))


def test_ten_thousand_hand_overs_leak_no_descriptor_and_no_byte():
    other, counts = Other(), []
    for byte in range(10):
        with tag("sent"):
            other(take, *(filled(512, byte) for _ in range(1000)))
        assert other(has, byte)
        other(forget)
        soon(lambda: live("sent") == 0)
        time.sleep(0.1)
        counts.append((descriptors(None), other(descriptors)))
    assert all(a <= b for a, b in zip(counts[-1], counts[0], strict=True)), counts
    other.end()


def test_a_tensor_that_is_dropped_during_a_capture_goes_back_after_it():
    other = Other()
    source, received = filled(MIB, 3), [other(make, MIB, 1)]

    def work():
        received.clear()
        return through_scratch(source)

    graph, result = captured(work)
    graph.replay()
    assert holds(result, 3)
    soon(lambda: other(reserved) == 0)
    other.end()


def reserved(_):
    cuda.empty_cache()
    return cuda.memory_reserved()


def test_a_tag_pauses_once_its_tensors_have_been_given_back():
    other = Other()
    weights = stitched_weights()
    other(take, weights[4])
    with raises(millpond.Error, "other processes"):
        pause("weights")
    other(forget)
    letter = reduce_tensor(weights[0])
    with raises(millpond.Error, "other processes"):
        pause("weights", keep=False)
    other(open_letter, *letter)
    assert other(has, 1)
    other(forget)
    with tag("shareable"):
        own = filled(MIB, 8)
    pause()
    resume()
    other(take, weights[4])
    assert other(has, 5) and holds(own, 8)
    other.end()


INCREMENT = b"""
.version 7.0
.target sm_52
.address_size 64

.visible .entry increment(.param .u64 at)
{
    .reg .b32 %r<3>;
    .reg .b64 %rd<3>;

    ld.param.u64 %rd1, [at];
    cvta.to.global.u64 %rd2, %rd1;
    ld.global.u32 %r1, [%rd2];
    add.u32 %r2, %r1, 1;
    st.global.u32 [%rd2], %r2;
    ret;
}
"""


def increment_from(device, byte):
    """Runs a kernel there that adds one to this byte, which starts a word."""
    api, (module, kernel) = ctypes.CDLL("libcuda.so.1"), (ctypes.c_void_p(), ctypes.c_void_p())
    address = ctypes.c_uint64(byte.data_ptr())
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    cuda.synchronize(byte.device)
    with cuda.device(device):
        cuda.synchronize()
        assert api.cuModuleLoadData(ctypes.byref(module), INCREMENT) == 0
        assert api.cuModuleGetFunction(ctypes.byref(kernel), module, b"increment") == 0
        assert api.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None) == 0
        cuda.synchronize()


def test_a_kernel_on_one_device_reads_and_writes_the_others_memory():
    need_two_devices()
    before = stitched_weights()[4]
    # A converting copy is where PyTorch turns peer access on.
    torch.empty(8, dtype=torch.half, device="cuda:1").copy_(before[:8])
    before[:8].copy_(torch.zeros(8, dtype=torch.half, device="cuda:1"))
    tensors = before, filled(6 * MIB, 5), filled(MIB, 5, device=1)
    for byte in 6, 7:
        for tensor in tensors:
            increment_from(1 - tensor.device.index, tensor[-4:])
            assert tensor[-4:].tolist() == [byte, 5, 5, 5]
        pause("weights")
        resume("weights")


def test_dropping_a_tensor_does_not_wait_for_another_devices_stream():
    need_two_devices()
    stream, tensor = slow_stream(1), empty(8 * MIB)
    tensor.record_stream(stream)
    address = tensor.data_ptr()
    del tensor
    assert "Synchronize" not in driver("calls") and empty(8 * MIB).data_ptr() != address
