"""Marks the end of each training step, from the optimizer."""

from __future__ import annotations

import weakref
from collections.abc import Callable


class Steps:
    """A job may step several optimizers in each iteration, so only one of them counts."""

    def __init__(self, mark: Callable[[], object]) -> None:
        self.mark = mark
        self.leader: Callable[[], object] = lambda: None
        self.since: weakref.WeakSet[object] = weakref.WeakSet()

    def after_step(self, optimizer: object) -> None:
        leader = self.leader()
        # One that comes round twice while the leader does not has taken over.
        if leader is None or leader is optimizer or optimizer in self.since:
            self.leader = weakref.ref(optimizer)
            self.since.clear()
            self.mark()
        else:
            self.since.add(optimizer)


def mark_with(mark: Callable[[], object]) -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = Steps(mark)

    def hook(optimizer: object, *_: object) -> None:
        # A call to C would break a compiled optimizer's graph.
        if not torch.compiler.is_compiling():
            steps.after_step(optimizer)

    register_optimizer_step_post_hook(hook)
