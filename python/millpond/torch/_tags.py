"""Named pools, which can be paused and resumed."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable, Iterator

from millpond import Error

Names = str | Iterable[str] | None

_OUT_OF_MEMORY = 1
# Its blocks are for other processes, and it cannot pause.
_SHAREABLE = "shareable"
_COLUMNS = ("allocated", "reserved", "paused", "kept")


class Tags:
    def __init__(self, allocator: ctypes.CDLL) -> None:
        self.allocator = allocator
        allocator.millpond_torch_set_tag.restype = ctypes.c_char_p
        allocator.millpond_torch_error.restype = ctypes.c_char_p
        # The library points at these bytes, so they are never dropped.
        self.names: dict[str, bytes] = {}

    @contextlib.contextmanager
    def scope(self, name: str) -> Iterator[None]:
        if not isinstance(name, str) or not name or "\0" in name:
            raise Error(f"{name!r} cannot name a tag; give some text")
        text = self.names.setdefault(name, name.encode())
        outer = self.allocator.millpond_torch_set_tag(text)
        try:
            yield
        finally:
            self.allocator.millpond_torch_set_tag(outer and self.names[outer.decode()])

    def chosen(self, names: Names) -> list[str]:
        if names is None:
            return [name for name in self.names if name != _SHAREABLE]
        chosen = [names] if isinstance(names, str) else list(names)
        for name in filter(lambda name: name not in self.names, chosen):
            known = ", ".join(map(repr, self.names)) or "none"
            raise Error(f"no tag is named {name!r}; this process has {known}")
        return chosen

    def pause(self, names: Names, keep: bool) -> None:
        for one in self.chosen(names):
            status = self.allocator.millpond_torch_pause(self.names[one], ctypes.c_bool(keep))
            self.check(status, f"cannot pause {one!r}")

    def resume(self, names: Names) -> None:
        for one in self.chosen(names):
            status = self.allocator.millpond_torch_resume(self.names[one])
            self.check(status, f"cannot resume {one!r}")

    def stats(self, name: str) -> dict[str, int]:
        figures = (ctypes.c_uint64 * len(_COLUMNS))()
        status = self.allocator.millpond_torch_tag_stats(self.names[name], figures)
        self.check(status, f"cannot look at {name!r}")
        return dict(zip(_COLUMNS, figures, strict=True))

    def check(self, status: int, what: str) -> None:
        import torch

        if status == 0:
            return
        why = f"{what}: {self.allocator.millpond_torch_error().decode(errors='replace')}"
        if status == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(f"CUDA out of memory. millpond {why}")
        raise Error(why)
