"""Puts millpond in the place of PyTorch's allocators. PyTorch is imported only by `enable`."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from contextlib import AbstractContextManager
from typing import Literal

from millpond import Error, _c
from millpond.torch import _build, _report, _sharing, _steps, _tags

__all__ = ["empty_cpu_cache", "enable", "is_enabled", "pause", "resume", "tag", "tag_stats"]

_NCCL_HOOKS = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)

_lock = threading.Lock()
_installed: dict[str, ctypes.CDLL] = {}


def enable(*, cuda: bool = True, cpu: bool = False) -> None:
    """Serves GPU and pinned memory if `cuda`, and large CPU tensors if `cpu`.

    Call it before the first use of CUDA. A second call changes nothing that is already on.

    Raises:
        millpond.Error: If it cannot be done. PyTorch is then as it was.
    """
    # Before the lock, since under MILLPOND_ENABLE the import comes back here.
    import torch

    with _lock:
        wanted = {"cuda": cuda, "cpu": cpu}
        parts = [part for part, on in wanted.items() if on and part not in _installed]
        if "cuda" in parts:
            _check_settings()
            if torch.cuda.is_initialized():
                raise _too_late()
            if torch.version.cuda and (backend := torch.cuda.get_allocator_backend()) != "native":
                raise Error(
                    f"PyTorch's allocator has been changed to {backend}; take `backend:` out of "
                    "PYTORCH_ALLOC_CONF, or remove the call of change_current_allocator"
                )
        # All are loaded before any is installed.
        loaded = {part: _build.load(part) for part in parts}
        if "cuda" in loaded:
            _install_cuda(loaded["cuda"])
        if "cpu" in loaded:
            loaded["cpu"].millpond_torch_install_cpu()
        _installed.update(loaded)


def is_enabled(part: Literal["cuda", "cpu"] = "cuda") -> bool:
    """Whether millpond is PyTorch's allocator for that kind of device."""
    if part not in _installed:
        return False
    # A program can put yet another in its place until CUDA starts.
    return part == "cpu" or bool(_installed[part].millpond_torch_is_installed())


def empty_cpu_cache() -> None:
    """Gives the system back the memory that freed CPU tensors have left in the pool."""
    if is_enabled("cpu"):
        _c.check(_c.library().millpond_host_trim())


def tag(name: str) -> AbstractContextManager[None]:
    """Puts the GPU tensors that this thread makes inside it in the pool of this name.

    A graph's memory is in the tag that was current when its capture began. Scopes nest.
    """
    return _named_pools().scope(name)


def pause(tag: _tags.Names = None, keep: bool = True) -> None:
    """Waits for the GPU, and gives back the memory of a tag, several or all. Addresses stay.

    With `keep`, the contents go to pinned host memory; without, they are zeros after `resume`.
    Until then, use none of its tensors, and replay no graph that does.

    Raises:
        millpond.Error: If it cannot be done. No kept byte is lost, and it can be called again.
    """
    _named_pools().pause(tag, keep)


def resume(tag: _tags.Names = None) -> None:
    """Puts memory under the tensors of paused tags, one by one, and waits for their contents.

    Raises:
        torch.OutOfMemoryError: If there is too little room. That tag is still paused, and whole.
    """
    _named_pools().resume(tag)


def tag_stats() -> dict[str, dict[str, int]]:
    """Each tag's bytes on all GPUs: `allocated`, `reserved`, `paused` and, on the host, `kept`."""
    pools = _named_pools()
    return {name: pools.stats(name) for name in list(pools.names)}


def _named_pools() -> _tags.Tags:
    if not is_enabled():
        raise Error("tags need millpond; call millpond.torch.enable(), or set MILLPOND_ENABLE=1")
    with _lock:
        return _tags_of(_installed["cuda"])


_tags_of = functools.cache(_tags.Tags)


def _is_set(name: str) -> bool:
    return os.environ.get(name, "").lower() in {"1", "y", "yes", "t", "true"}


def _check_settings() -> None:
    _c.check(_c.library().millpond_check_settings())
    for name in filter(_is_set, _NCCL_HOOKS):
        raise Error(
            f"{name} has NCCL keep hold of memory that millpond may give back; unset it, and "
            "register a MemPool with NCCL's own allocator instead"
        )


def _too_late() -> Error:
    return Error(
        "CUDA has already started on PyTorch's own allocator; call millpond.torch.enable() before "
        "the first use of CUDA, such as set_device, or set MILLPOND_ENABLE=1"
    )


def _install_cuda(allocator: ctypes.CDLL) -> None:
    allocator.millpond_torch_install.restype = ctypes.c_bool
    allocator.millpond_torch_is_installed.restype = ctypes.c_bool
    caches = not _is_set("PYTORCH_NO_CUDA_MEMORY_CACHING")
    if not allocator.millpond_torch_install(_report.CALLBACK, ctypes.c_bool(caches)):
        raise _too_late()
    _sharing.send_with(allocator)
    _steps.mark_with(allocator.millpond_torch_end_step)
