"""Writes a report when memory runs out with history on."""

from __future__ import annotations

import ctypes
import pickle
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from millpond import _c

# Programs catch the error and try again, perhaps often. So reports get a share of their time, after
# an allowance that lets the error which ends a job have its own.
SHARE_OF_TIME = 0.1
ALLOWANCE_SECONDS = 20
TIMEOUT_SECONDS = 120


class Reports:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.folder: Path | None = None
        self.began = time.monotonic()
        self.spent = 0.0
        self.last = ""

    def sentence(self) -> str:
        with self.lock:
            start = time.monotonic()
            if self.spent > ALLOWANCE_SECONDS + (start - self.began) * SHARE_OF_TIME:
                return f"{self.last} (of an earlier error)"
            try:
                self.last = self.write()
            # Whatever went wrong, the program is owed its OutOfMemoryError.
            except Exception as why:  # noqa: BLE001
                self.last = f"No report could be written: {why}"
            self.spent += time.monotonic() - start
            return self.last

    def write(self) -> str:
        import torch

        self.folder = self.folder or Path(tempfile.mkdtemp(prefix="millpond-"))
        snapshot, page = self.folder / "snapshot.pickle", self.folder / "report.html"
        snapshot.write_bytes(pickle.dumps(torch.cuda.memory._snapshot()))
        command = [_c.program(), "report", str(snapshot), "-o", str(page)]
        try:
            subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT_SECONDS)
        except (OSError, subprocess.SubprocessError):
            return f"For a report on what is live, run: millpond report {snapshot}"
        return f"A report on what is live: {page}"

    def for_c(self, out: int, room: int, resend: ctypes._Pointer[ctypes.c_int]) -> None:
        # No exception can pass through C, so one from a signal's handler has the signal sent again.
        text = "The report was interrupted."
        try:
            text = self.sentence()
        except KeyboardInterrupt:
            resend[0] = signal.SIGINT
        except SystemExit:
            resend[0] = signal.SIGTERM
        (ctypes.c_char * room).from_address(out).value = text.encode(errors="replace")[: room - 1]


_Reporter = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_int))
CALLBACK = _Reporter(Reports().for_c)
