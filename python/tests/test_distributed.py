"""Two ranks under torchrun. Run as a program, this file is the job."""

import os
import pickle
import sys
import time
from multiprocessing.reduction import ForkingPickler

import torch
from support import (
    MIB,
    ON_GPU,
    batch,
    check_driver,
    empty,
    fill,
    filled,
    holds,
    mlp,
    need_two_devices,
    python,
)
from test_graphs import captured, through_scratch
from torch import cuda, distributed

from millpond.torch import pause, resume, tag


def train(kind):
    model = mlp()
    if kind == "ddp":
        # The stand-in for NCCL sends nothing, so it would fail the comparison of the ranks' models.
        model = torch.nn.parallel.DistributedDataParallel(model, init_sync=ON_GPU)
    else:
        from torch.distributed.fsdp import fully_shard

        for part in model[0], model[2], model:
            fully_shard(part)
    optimizer, allocated = torch.optim.AdamW(model.parameters()), []
    for step in range(6):
        loss = model(batch()).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        if step == 2:
            # NCCL's watchdog holds DDP's first buckets until its timer fires, and not every
            # version has a call that waits for it.
            torch.cuda.synchronize()
            time.sleep(2)
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[-1] == allocated[-2] > 0, allocated


def everything(rank):
    """Each rank serves from a graph, sleeps while it trains, and wakes with the other's weights."""
    talk = distributed.new_group(backend="gloo")
    with tag("weights"):
        weights = [empty(size * MIB + 1000, rank) for size in range(20, 44)]
    with tag("kv_cache"):
        cache = empty(256 * MIB, rank)
    with tag("graphs"):
        graph, result = captured(lambda: cache[:512].copy_(through_scratch(weights[0])).clone())
    model = torch.nn.parallel.DistributedDataParallel(mlp(), init_sync=ON_GPU)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 4):
        pause("weights")
        pause(["kv_cache", "graphs"], keep=False)
        # Activations of unlike sizes, half of which make way for larger ones.
        held = [empty((51 + step + size * 21 % 120) * MIB, rank) for size in range(28)][::2]
        held += [empty((270 + size) * MIB, rank) for size in range(7)]
        model(batch()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        del held
        trained, letters = filled(weights[0].nbytes, 2 * step + rank, rank), [None, None]
        distributed.all_gather_object(letters, bytes(ForkingPickler.dumps(trained)), talk)
        del trained
        resume()
        weights[0].copy_(pickle.loads(letters[1 - rank]))
        distributed.barrier(talk)
        fill(result, 0)
        graph.replay()
        assert holds(result, 2 * step + 1 - rank)
    waste = cuda.max_memory_reserved() / cuda.max_memory_allocated() - 1
    os.write(1, f"rank {rank} wasted {waste:.2%} of {cuda.max_memory_allocated()}\n".encode())
    assert waste < 0.02


def job(kind):
    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    distributed.init_process_group("nccl")
    everything(rank) if kind == "everything" else train(kind)
    check_driver()
    distributed.destroy_process_group()
    os.write(1, f"trained on {torch.cuda.get_allocator_backend()}\n".encode())
    # Python aborts if autograd's thread is still tidying up when it ends, under any allocator.
    os._exit(0)


def under_torchrun(kind):
    need_two_devices()
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    said = python(*launcher, "--nproc-per-node=2", __file__, kind)
    assert said.count("trained on millpond") == 2, said


def test_ddp():
    under_torchrun("ddp")


def test_fsdp2():
    under_torchrun("fsdp2")


def test_graphs_a_pause_a_shared_tensor_and_two_ranks_waste_under_two_percent():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    under_torchrun("everything")


if __name__ == "__main__":
    job(sys.argv[1])
