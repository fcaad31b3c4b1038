"""Puts millpond in the place of PyTorch's allocators. PyTorch is imported only by `enable`."""

from __future__ import annotations

import ctypes
import os
import threading
from typing import Literal

from millpond import Error, _c
from millpond.torch import _build, _report, _steps

__all__ = ["empty_cpu_cache", "enable", "is_enabled"]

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
    _steps.mark_with(allocator.millpond_torch_end_step)
