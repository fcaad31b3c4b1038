"""The allocator's history, with what it lacks: waits, emptied caches and `record_stream`."""

from __future__ import annotations

from collections import defaultdict
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.cuda import _gpu_trace


class Note(NamedTuple):
    op: str
    address: int | None = None
    stream: int | None = None


class Recording:
    """Records from its creation on, which must come before the first allocation."""

    def __init__(self) -> None:
        # By the number of allocations and frees that came before.
        self.notes: dict[int, list[Note]] = defaultdict(list)
        torch.cuda.init()
        torch.cuda.memory._record_memory_history(context=None, max_entries=10_000_000)
        torch._C._activate_gpu_trace()
        _gpu_trace.register_callback_for_device_synchronization(lambda: self.note("sync"))
        _gpu_trace.register_callback_for_stream_synchronization(
            lambda stream: self.note("sync", stream=stream)
        )
        empty_cache, record_stream = torch._C._cuda_emptyCache, torch.Tensor.record_stream

        def trim() -> None:
            self.note("trim")
            empty_cache()

        def use(tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
            self.note("use", tensor.untyped_storage().data_ptr(), stream.cuda_stream)
            record_stream(tensor, stream)

        torch._C._cuda_emptyCache, torch.Tensor.record_stream = trim, use

    def note(self, op: str, address: int | None = None, stream: int | None = None) -> None:
        blocks = torch.cuda.memory_stats_as_nested_dict()["allocation"]["all"]
        self.notes[blocks["allocated"] + blocks["freed"]].append(Note(op, address, stream))

    def rows(self) -> list[str]:
        """The trace up to its last step, and so without the tear-down."""
        writer, position = Writer(), 0
        writer.add_notes(self.notes[0])
        for entry in torch.cuda.memory._snapshot()["device_traces"][0]:
            writer.add_entry(entry)
            if entry["action"] in ("alloc", "free_requested"):
                position += 1
                writer.add_notes(self.notes[position])
        while writer.rows[-1] != "step,,,":
            writer.rows.pop()
        return writer.rows


class Writer:
    """Numbers blocks and streams in order of appearance, since addresses vary from run to run."""

    def __init__(self) -> None:
        self.rows: list[str] = []
        self.ids = count()
        self.live: dict[int, int] = {}
        self.streams = {0: 0}

    def stream(self, handle: int | None) -> int | str:
        return "" if handle is None else self.streams.setdefault(handle, len(self.streams))

    def add_entry(self, entry: dict[str, Any]) -> None:
        # A graph keeps the scratch that it freed while it was captured, and a trace has no row for
        # that. So the segments of a graph's pool stand for the blocks in them.
        in_graph = tuple(entry["pool_id"]) != (0, 0)
        take, give = ("segment_alloc", "segment_free") if in_graph else ("alloc", "free_requested")
        if entry["action"] == take:
            block = self.live[entry["addr"]] = next(self.ids)
            self.rows.append(f"alloc,{block},{entry['size']},{self.stream(entry['stream'])}")
        elif entry["action"] == give:
            self.rows.append(f"free,{self.live.pop(entry['addr'])},,")

    def add_notes(self, notes: list[Note]) -> None:
        for op, address, stream in notes:
            block = "" if address is None else self.live[address]
            row = f"{op},{block},,{self.stream(stream)}"
            if op == "step" or [row] != self.rows[-1:]:
                self.rows.append(row)
