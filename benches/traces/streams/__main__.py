"""Record a job with several streams, as PyTorch's CUDA allocator sees it.

Usage: python benches/traces/streams OUT_DIR NAME   (writes OUT_DIR/NAME.csv.gz)

It needs only a CUDA build of PyTorch. No size depends on a value that a kernel computes.
"""

import argparse
import gc
import gzip
import random
from pathlib import Path

from jobs import JOBS
from recording import Recording


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name", choices=JOBS)
    arguments = parser.parse_args()

    gc.disable()  # cycles are collected at step ends only, so that traces are reproducible
    recording = Recording()
    for _ in JOBS[arguments.name](random.Random(0)):
        gc.collect(0)
        recording.note("step")
    rows = recording.rows()
    data = "".join(f"{row}\n" for row in ["op,id,size,stream", *rows]).encode()
    (arguments.folder / f"{arguments.name}.csv.gz").write_bytes(gzip.compress(data, mtime=0))
    print(arguments.name, len(rows), "rows")


if __name__ == "__main__":
    main()
