"""Lets `torch.multiprocessing` rebuild the GPU tensors that millpond sends, on any allocator.

A spawned worker unpickles its arguments before its own code can call `enable`. So this is installed
at `import torch`, passes on every handle that is not ours, and loads nothing until one is.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
from collections.abc import Callable

_PREFIX = b"millpond:"
_RETRY_SECONDS = 0.1

# Imports that have been dropped, and that a capture keeps us from waiting for.
_dropped: list[int] = []


class Import:
    """Another process's block. A storage has it as an attribute, so they go together."""

    pointer: int | None = None

    def __init__(self, device: int, handle: bytes) -> None:
        from millpond import _c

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
    from millpond.torch import is_enabled

    if torch.cuda._is_in_bad_fork():
        return
    # Our library knows of every capture, but only if it is the allocator.
    if not is_enabled() and torch.cuda.is_current_stream_capturing():
        return
    with contextlib.suppress(IndexError):
        while pointer := _dropped.pop():
            if _c.library().millpond_free(ctypes.c_void_p(pointer)) != 0:
                _dropped.append(pointer)
                retry = threading.Timer(_RETRY_SECONDS, _let_go)
                retry.daemon = True
                retry.start()
                return


@functools.cache
def install() -> None:
    import torch

    storage = torch.UntypedStorage
    rebuild, release = storage._new_shared_cuda, storage._release_ipc_counter_cuda

    def new_shared_cuda(device: int, handle: bytes, size: int, *rest: object) -> object:
        if not _is_ours(handle):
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

        if _is_ours(handle):
            _c.check(_c.library().millpond_import(0, handle, None, None))
        else:
            release(handle, offset)

    storage._new_shared_cuda = staticmethod(new_shared_cuda)
    storage._release_ipc_counter_cuda = staticmethod(release_ipc_counter_cuda)


def _is_ours(handle: object) -> bool:
    return isinstance(handle, bytes) and handle.startswith(_PREFIX)
