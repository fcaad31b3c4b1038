"""Runs each `test_` function in a forked process of its own, and reports as `cargo test` does.

Usage: python run.py [TEXT]...    Only the tests whose names have one of these texts run.

An allocator cannot be changed twice, so tests share no process. This needs nothing but PyTorch,
since a machine with a GPU may have nothing else.
"""

import importlib
import os
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import support
import torch._dynamo

SKIPPED = 77
TIMEOUT_SECONDS = 300


def run_here(test):
    signal.alarm(TIMEOUT_SECONDS)
    warnings.simplefilter("ignore")
    try:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["TMPDIR"] = tempfile.tempdir = folder
            test()
            support.check_driver()
    except support.Skip as why:
        print(why)
        return SKIPPED
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        return 1
    return 0


def run_apart(tests):
    """Each test's title, its exit status, and all that it printed, as it ends."""
    # On a GPU, tests would take each other's memory.
    at_once = 1 if support.ON_GPU else 2
    waiting, running = list(tests), {}
    while waiting or running:
        while waiting and len(running) < at_once:
            title, test = waiting.pop(0)
            log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
            if (child := os.fork()) == 0:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                status = run_here(test)
                sys.stdout.flush()
                os._exit(status)
            running[child] = title, log
        child, status = os.wait()
        title, log = running.pop(child)
        with log:
            log.seek(0)
            yield title, os.waitstatus_to_exitcode(status), log.read().strip()


def chosen():
    allocator = "millpond" if support.ON_MILLPOND else "native"
    for file in sorted(Path(__file__).parent.glob("test_*.py")):
        for name, test in vars(importlib.import_module(file.stem)).items():
            title = f"{allocator}::{file.stem}::{name}"
            if name.startswith("test_") and any(t in title for t in sys.argv[1:] or [""]):
                yield title, test


def main():
    where = "a GPU" if support.ON_GPU else "the test driver, not a GPU"
    print(f"PyTorch {torch.__version__} tests run on: {where}", file=sys.stderr, flush=True)
    passed = failed = skipped = 0
    for title, status, said in run_apart(chosen()):
        if status == 0:
            passed, outcome = passed + 1, "ok"
        elif status == SKIPPED:
            skipped, outcome = skipped + 1, f"ignored, {said.splitlines()[-1]}"
        else:
            failed, outcome = failed + 1, f"FAILED\n{said}\nexit status {status}"
        print(f"test {title} ... {outcome}", flush=True)
    verdict = "ok" if passed + skipped and not failed else "FAILED"
    print(f"test result: {verdict}. {passed} passed; {failed} failed; {skipped} ignored;")
    return verdict != "ok"


if __name__ == "__main__":
    sys.exit(main())
