"""Has `torch.multiprocessing` send our GPU tensors. `millpond._receiving` is the other end."""

from __future__ import annotations

import ctypes

from millpond import Error, _receiving

_HANDLE_SIZE = 128


def send_with(allocator: ctypes.CDLL) -> None:
    import torch

    _receiving.install()
    allocator.millpond_torch_error.restype = ctypes.c_char_p
    native = torch.UntypedStorage._share_cuda_

    def share_cuda(storage: torch.UntypedStorage) -> object:
        if hasattr(storage, "_millpond_import"):
            raise Error("a tensor that came from another process cannot be sent on; send a clone")
        handle = ctypes.create_string_buffer(_HANDLE_SIZE)
        if allocator.millpond_torch_share(ctypes.c_void_p(storage.data_ptr()), handle) != 0:
            why = allocator.millpond_torch_error().decode(errors="replace")
            raise Error(f"cannot share the tensor: {why}")
        if not handle.value:
            return native(storage)
        # In PyTorch's order. The handle stands for the count of receivers too, and no event is
        # needed, since an import waits.
        device = storage.device.index
        return device, handle.value, storage.nbytes(), 0, handle.value, 0, b"", False

    torch.UntypedStorage._share_cuda_ = share_cuda
