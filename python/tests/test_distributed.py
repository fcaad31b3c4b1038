"""Two ranks under torchrun. Run as a program, this file is the job."""

import os
import sys
import time

import torch
from support import ON_GPU, batch, check_driver, mlp, need_two_devices, python
from torch import distributed


def job(kind):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl")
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


if __name__ == "__main__":
    job(sys.argv[1])
