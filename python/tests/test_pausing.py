"""Tags, pause and resume."""

import threading

import torch
from support import (
    GIB,
    MIB,
    ON_GPU,
    batch,
    driver,
    empty,
    fill,
    filled,
    holds,
    mlp,
    need,
    need_two_devices,
    python,
    raises,
    slow_stream,
    taken,
    total,
)
from test_graphs import captured, through_scratch
from torch import cuda

import millpond
from millpond.torch import pause, resume, tag, tag_stats


def stitched_weights():
    """Five tensors that hold 1 to 5. The last lies in the holes between the others."""
    with tag("weights"):
        pairs = [(empty(8 * MIB), filled(2 * MIB, byte)) for byte in range(1, 5)]
        weights = [wall for _, wall in pairs]
        del pairs
        weights.append(filled(32 * MIB, 5))
    assert tag_stats()["weights"]["reserved"] == 40 * MIB, "it is not stitched"
    return weights


def test_a_hundred_rounds_keep_weights_drop_the_cache_and_replay_a_graph():
    weights = stitched_weights()
    with tag("kv_cache"):
        cache = filled(64 * MIB, 9)
    with tag("graphs"):
        graph, result = captured(lambda: cache[:512].copy_(through_scratch(weights[4])).clone())
    addresses = [tensor.data_ptr() for tensor in (*weights, cache, result)]
    rounds, objects = [], []
    for _ in range(100):
        awake, allocated = taken(), cuda.memory_allocated()
        pause("weights", keep=True)
        pause(["kv_cache", "graphs"], keep=False)
        assert taken() < awake / 100 and cuda.memory_allocated() < allocated / 100
        others = [empty(total() // 10 * 4), empty(total() // 10 * 4), filled(64 * MIB, 0xEE)]
        del others
        resume()
        assert addresses == [tensor.data_ptr() for tensor in (*weights, cache, result)]
        assert all(holds(weight, byte) for byte, weight in enumerate(weights, 1))
        assert holds(cache, 0)
        graph.replay()
        assert holds(result, 5) and holds(cache[:512], 5)
        cuda.empty_cache()
        rounds.append((taken(), cuda.memory_allocated()))
        objects.append(None if ON_GPU else driver("leaks"))
    # The second round is the last to add to the cache of events.
    assert len(set(rounds)) == len(set(objects[1:])) == 1


def test_a_fault_at_any_driver_call_loses_no_byte_and_the_call_can_be_repeated():
    weights = stitched_weights()
    for call in (pause, resume):
        errors = 0
        for nth in range(1, 400):
            if call is resume:
                pause()
            driver(f"fail * {nth} 999")
            try:
                call("weights")
                driver("clear-faults")
            except millpond.Error:
                errors += 1
                driver("clear-faults")
                assert (tag_stats()["weights"]["paused"] > 0) == (call is resume)
                call("weights")
            resume()
            assert all(holds(weight, byte) for byte, weight in enumerate(weights, 1)), nth
        assert 20 < errors < 399


def test_a_resume_with_too_little_room_is_out_of_memory_and_loses_nothing():
    cuda.set_per_process_memory_fraction(64 * MIB / total())
    weights = stitched_weights()
    with raises(torch.OutOfMemoryError, 'beside "weights": reserved 40 MiB'):
        empty(40 * MIB)
    pause("weights")
    squatter = filled(40 * MIB, 6)
    with raises(torch.OutOfMemoryError, "CUDA out of memory", "cannot resume 'weights'"):
        resume("weights")
    assert tag_stats()["weights"] == {
        "allocated": 0,
        "reserved": 0,
        "paused": 40 * MIB,
        "kept": 40 * MIB,
    }
    del squatter
    resume("weights")
    assert all(holds(weight, byte) for byte, weight in enumerate(weights, 1))


def test_a_pause_waits_for_every_stream():
    stream = slow_stream()
    with tag("weights"):
        weight = filled(8 * MIB, 1)
    source = filled(8 * MIB, 2)
    stream.wait_stream(cuda.current_stream())
    with cuda.stream(stream):
        weight.copy_(source)
    pause("weights")
    resume("weights")
    assert holds(weight, 2)


def test_a_tensor_that_is_dropped_while_paused_is_not_mapped_again():
    weights = stitched_weights()
    pause("weights")
    weights[4].record_stream(cuda.Stream())
    del weights[1:]
    resume("weights")
    assert taken() == cuda.memory_allocated() == 2 * MIB and holds(weights[0], 1)


def test_history_and_snapshots_name_the_tag_and_leave_out_what_is_paused():
    cuda.memory._record_memory_history()
    weights, plain = stitched_weights(), empty(4 * MIB)

    def live():
        snapshot = cuda.memory._snapshot()
        signs = {"alloc": 1, "free_requested": -1}
        events = [event for event in snapshot["device_traces"][0] if event["action"] in signs]
        tagged = sum(
            signs[e["action"]] * e["size"] for e in events if e["user_metadata"] == "tag=weights"
        )
        segments = snapshot["segments"]
        assert (
            sum(segment["total_size"] for segment in segments) == cuda.memory_reserved() == taken()
        )
        return tagged, sum(segment["allocated_size"] for segment in segments)

    assert live() == (40 * MIB, 44 * MIB)
    pause("weights")
    assert live() == (0, plain.nbytes)
    resume("weights")
    assert live() == (sum(weight.nbytes for weight in weights), 44 * MIB)


def test_tags_nest_and_belong_to_their_thread():
    made = []
    with tag("outer"):
        with tag("inner"):
            made.append(empty(MIB))
        thread = threading.Thread(target=lambda: made.append(empty(2 * MIB)))
        thread.start()
        thread.join()
        made.append(empty(4 * MIB))
    made.append(empty(8 * MIB))
    assert {name: one["allocated"] for name, one in tag_stats().items()} == {
        "outer": 4 * MIB,
        "inner": MIB,
    }


def test_what_loading_left_idle_in_a_tag_serves_others_with_no_limit():
    with tag("weights"):
        weights = empty(GIB // 4)
        empty(GIB)
    cuda.synchronize()
    with tag("kv_cache"):
        cache = empty(GIB)
    assert cuda.max_memory_reserved() <= 1.01 * (weights.nbytes + cache.nbytes)


def test_a_graph_is_in_the_tag_that_its_capture_began_under():
    source, pool = filled(8 * MIB, 3), cuda.graph_pool_handle()

    def work():
        with tag("ignored"):
            return through_scratch(source)

    plain, plain_result = captured(work, pool=pool)
    with tag("graphs"):
        tagged, tagged_result = captured(work, pool=pool)
    assert tag_stats()["ignored"]["reserved"] == 0 and tag_stats()["graphs"]["reserved"] >= 16 * MIB
    pause("graphs")
    plain.replay()
    assert holds(plain_result, 3)
    resume("graphs")
    fill(source, 4)
    tagged.replay()
    assert holds(tagged_result, 4)


def test_a_workspace_that_was_made_in_a_tag_is_not_used_while_that_is_paused():
    def run():
        with tag("weights"):
            model = mlp()
            model(batch()) @ batch(512)
            cuda.current_blas_handle()
        return model

    model = run()
    needed = sum(parameter.nbytes for parameter in model.parameters())
    need(tag_stats()["weights"]["allocated"] > needed + MIB // 2, "this PyTorch keeps no workspace")
    pause("weights")
    assert tag_stats()["weights"]["kept"] == needed
    before = cuda.memory_allocated()
    cuda.current_blas_handle()
    assert cuda.memory_allocated() > before


def test_a_tag_is_paused_on_every_device_and_resumed_on_all_or_none():
    need_two_devices()
    with tag("weights"):
        weights = [filled(8 * MIB, 1 + device, device) for device in range(2)]
    pause("weights")
    cuda.set_per_process_memory_fraction(MIB / total(), 1)
    with raises(torch.OutOfMemoryError):
        resume("weights")
    assert tag_stats()["weights"]["paused"] == 16 * MIB
    cuda.set_per_process_memory_fraction(1.0, 1)
    resume("weights")
    assert holds(weights[0], 1) and holds(weights[1], 2)


def test_each_mistake_says_what_to_do():
    weights = stitched_weights()
    with raises(millpond.Error, "no tag is named 'wieghts'", "'weights'"):
        pause("wieghts")
    with raises(millpond.Error, "cannot name a tag"), tag(""):
        pass

    def work():
        with raises(millpond.Error, "records a graph"):
            pause("weights")
        return weights[0].clone()

    graph, result = captured(work)
    graph.replay()
    assert holds(result, 1)
    pause("weights")
    with raises(RuntimeError, "the tag 'weights' is paused"), tag("weights"):
        empty(1)
    said = python(
        "-c", "import millpond.torch; millpond.torch.tag('x')", succeeds=False, MILLPOND_ENABLE="0"
    )
    assert "call millpond.torch.enable()" in said
