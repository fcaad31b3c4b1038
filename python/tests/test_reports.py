"""`millpond report` on what PyTorch records of a planted fault, under either allocator."""

import json
import subprocess
import sys

import torch
from support import MIB, batch, mlp, raises, total
from torch import cuda

from millpond import _c


def here(below=0):
    """The caller's line, or one below it, as a report spells its end."""
    return f"test_reports.py:{sys._getframe(1).f_lineno + below} "


def report():
    cuda.memory._dump_snapshot("snapshot.pickle")
    command = [_c.program(), "report", "snapshot.pickle"]
    [line] = subprocess.check_output([*command, "--json"], text=True).splitlines()
    return subprocess.check_output(command, text=True).splitlines(), json.loads(line)


def test_a_report_names_the_line_that_ran_out_of_memory():
    cuda.memory._record_memory_history(stacks="python")
    model, size = mlp(), total() * 3 // 5
    _kept, hoarder = torch.empty(size, dtype=torch.uint8, device="cuda"), here()
    model(batch())
    with raises(torch.OutOfMemoryError):
        victim = here(1)
        torch.empty(size - 2 * MIB, dtype=torch.uint8, device="cuda")
    (headline, next_step, failure, *_), figures = report()
    assert headline.startswith("Out of memory") and victim in failure, failure
    assert "another allocator will not help" in next_step and hoarder in next_step, next_step
    assert figures["needs"] > 2 * size - 2 * MIB and figures["caveats"] == [], figures


def test_a_report_names_the_line_that_leaks():
    cuda.memory._record_memory_history(stacks="python")
    model, kept = mlp(), []
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(8):
        model(batch()).sum().backward()
        kept.append((torch.empty(3 * MIB, dtype=torch.uint8, device="cuda"), here()))
        optimizer.step()
        optimizer.zero_grad()
    (headline, next_step, *rest), figures = report()
    assert headline.startswith("Likely a leak") and kept[0][1] in next_step, [headline, *rest]
    assert figures["growth_per_step"] == 3 * MIB
    assert all(use in " ".join(rest) for use in ("parameters", "gradients", "optimizer state")), (
        rest
    )
