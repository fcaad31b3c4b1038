"""Lets `torch.multiprocessing` rebuild the GPU tensors that millpond sends, on any allocator.

A spawned worker unpickles its arguments before its own code can call `enable`. So this is installed
at `import torch`, passes on every handle that is not ours, and loads nothing until one is.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable

_PREFIX = b"millpond:"
_UNAVAILABLE = 3

# Letting go of an import waits for the device, which would spoil a capture on any thread.
_lock = threading.RLock()
_capturing: set[int] = set()
_dropped: list[int] = []


class Import:
    """Another process's block. A storage has it as an attribute, so they go together."""

    pointer: int | None = None

    def __init__(self, device: int, handle: bytes) -> None:
        from millpond import _c

        _prepare(device)
        pointer, size = ctypes.c_void_p(), ctypes.c_size_t()
        where = ctypes.byref(pointer), ctypes.byref(size)
        _c.check(_c.library().millpond_import(device, handle, *where))
        self.pointer, self.size = pointer.value, size.value

    # The default keeps the function for when the module has been cleared.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.pointer and not is_finalizing():
            _dropped.append(self.pointer)
            _let_go()


def _let_go() -> None:
    import torch

    from millpond import _c

    if torch.cuda._is_in_bad_fork():
        return
    with _lock:
        if _capturing or not _dropped or torch.cuda.is_current_stream_capturing():
            return
        # A collection may come back here in the middle.
        for pointer in [_dropped.pop() for _ in range(len(_dropped))]:
            if _c.library().millpond_free(ctypes.c_void_p(pointer)) != 0:
                _dropped.append(pointer)


@functools.cache
def _prepare(device: int) -> None:
    import torch

    from millpond import _c
    from millpond.torch import is_enabled

    _watch_captures()
    # PyTorch's own allocator does not tell us when it turns peer access on.
    for peer in [] if is_enabled() else range(torch.cuda.device_count()):
        if peer != device and torch.cuda.can_device_access_peer(peer, device):
            _c.check(_c.library().millpond_enable_peer_access(device, peer))


@functools.cache
def _watch_captures() -> None:
    from torch.cuda import CUDAGraph

    begin, end = CUDAGraph.capture_begin, CUDAGraph.capture_end

    @functools.wraps(begin)
    def capture_begin(graph: object, *arguments: object, **options: object) -> None:
        with _lock:
            begin(graph, *arguments, **options)
            _capturing.add(id(graph))

    @functools.wraps(end)
    def capture_end(graph: object) -> None:
        try:
            end(graph)
        finally:
            _capturing.discard(id(graph))
            _let_go()

    CUDAGraph.capture_begin, CUDAGraph.capture_end = capture_begin, capture_end


@functools.cache
def install() -> None:
    import torch

    storage = torch.UntypedStorage
    rebuild, release = storage._new_shared_cuda, storage._release_ipc_counter_cuda

    def new_shared_cuda(device: int, handle: bytes, size: int, *rest: object) -> object:
        # CUDA's handles have 64 bytes, so a shorter one can only be one of ours that was cut.
        if not _is_ours(handle) and not (isinstance(handle, bytes) and len(handle) < 64):
            return rebuild(device, handle, size, *rest)
        from millpond import Error

        block = Import(device, handle)
        if size > block.size:
            raise Error(f"the shared block has {block.size} bytes, and the tensor {size}")
        where = torch.device("cuda", device)
        rebuilt = torch._C._construct_storage_from_data_pointer(block.pointer, where, size)
        rebuilt._millpond_import = block
        return rebuilt

    # PyTorch calls this instead if it has the storage already.
    def release_ipc_counter_cuda(handle: bytes, offset: int) -> None:
        from millpond import _c

        if not _is_ours(handle):
            release(handle, offset)
        elif (status := _c.library().millpond_import(0, handle, None, None)) != _UNAVAILABLE:
            _c.check(status)

    storage._new_shared_cuda = staticmethod(new_shared_cuda)
    storage._release_ipc_counter_cuda = staticmethod(release_ipc_counter_cuda)


def _is_ours(handle: object) -> bool:
    return isinstance(handle, bytes) and handle.startswith(_PREFIX)
