"""What the tests share. On the test driver kernels do nothing, so bytes move only by copies."""

import ctypes
import os
import subprocess
import sys
from contextlib import contextmanager

import torch
from torch import nn

import millpond.torch

MIB, GIB = 1 << 20, 1 << 30
ON_MILLPOND = millpond.torch.is_enabled()

_control = getattr(ctypes.CDLL("libcuda.so.1"), "millpond_test_driver_control", None)
ON_GPU = _control is None


class Skip(Exception):
    pass


def need(condition, why):
    if not condition:
        raise Skip(why)


def need_two_devices():
    need(torch.cuda.device_count() > 1, "it needs two GPUs")


def since(minor):
    return int(torch.__version__.split(".")[1]) >= minor


def driver(command):
    need(not ON_GPU, "it needs the test driver's controls")
    _control.restype = ctypes.c_char_p
    answer = _control(command.encode()).decode()
    assert not answer.startswith("error"), answer
    return answer


def check_driver():
    if not ON_GPU:
        driver("finish")
        violations = driver("violations")
        assert not violations, violations


def taken():
    """The bytes that the process has of the first device."""
    return torch.cuda.memory_reserved() if ON_GPU else int(driver("used 0"))


def slow_stream(device=0):
    """Its work stays unfinished until something waits for it."""
    stream = torch.cuda.Stream(device)
    if not ON_GPU:
        driver(f"hold {stream.cuda_stream}")
    return stream


def total():
    return torch.cuda.mem_get_info()[1]


def empty(size, device=0):
    return torch.empty(size, dtype=torch.uint8, device=f"cuda:{device}")


def fill(tensor, byte):
    return tensor.copy_(torch.full(tensor.shape, byte, dtype=torch.uint8), non_blocking=True)


def filled(size, byte, device=0):
    return fill(empty(size, device), byte)


def holds(tensor, byte):
    return bool((tensor.cpu() == byte).all())


def mlp():
    layers = nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512), nn.LayerNorm(512)
    return nn.Sequential(*layers).cuda()


def batch(rows=64):
    return torch.randn(rows, 512, device="cuda")


def train(model, inputs):
    """One step, which must leave the optimizer a state for every parameter."""
    optimizer = torch.optim.AdamW(model.parameters())
    loss = model(inputs).float().sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    assert len(optimizer.state) == len(list(model.parameters()))
    needed = 3 * sum(parameter.nbytes for parameter in model.parameters())
    assert needed <= torch.cuda.memory_allocated() <= torch.cuda.memory_reserved()


@contextmanager
def raises(kind, *texts):
    caught = []
    try:
        yield caught
    except kind as error:
        assert all(text in str(error) for text in texts), error
        caught.append(error.with_traceback(None))
    assert caught, f"no {kind.__name__} was raised"


def python(*arguments, succeeds=True, **variables):
    """All that a new interpreter prints."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == (0 if succeeds else 1), f"status {done.returncode}: {done.stdout}"
    assert "test driver: violation" not in done.stdout, done.stdout
    return done.stdout
