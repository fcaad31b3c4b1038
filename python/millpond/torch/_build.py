"""Compiles the C++ against the installed PyTorch, once, and keeps the result.

PyTorch's allocator classes gain virtual methods in every release, and a library that was built for
one release loads into another without complaint. So the cache's key has the exact build.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

from millpond import Error, _c

SOURCES = Path(__file__).parent / "csrc"
OLDEST, NEWEST = (2, 11), (2, 16)


def load(part: str) -> ctypes.CDLL:
    """Loads `cuda` or `cpu`, which is built first if need be."""
    _c.library()
    path = built(part)
    try:
        return ctypes.CDLL(str(path))
    except OSError as why:
        raise Error(f"cannot load {path}: {why}; delete it to have it built again") from None


def built(part: str) -> Path:
    _check_torch(part)
    path = _cache() / f"{part}-{_key()}.so"
    if path.exists():
        return path
    import fcntl

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".lock"), "w") as lock:
            # One rank builds while the others wait. The lock goes with a process that dies.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                # Machines may share the folder, and not the lock.
                partial = path.with_suffix(f".{platform.node()}.{os.getpid()}.part")
                try:
                    _compile(part, partial)
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
    except OSError as why:
        raise Error(
            f"cannot write to {path.parent}: {why}; set MILLPOND_CACHE_DIR to a folder of yours"
        ) from None
    return path


def command(part: str, output: Path) -> list[str]:
    import torch

    root = Path(torch.__file__).parent
    headers = [root / "include", root / "include/torch/csrc/api/include"]
    libraries = ["c10"]
    if part == "cuda":
        headers += _cuda_headers(str(torch.version.cuda))
        libraries += ["c10_cuda", "torch_cpu", "torch_cuda"]
    return [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *["-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden"],
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *[f"-isystem{folder}" for folder in headers],
        *[str(SOURCES / f"{part}.cpp"), "-o", str(output), f"-L{root / 'lib'}"],
        *[f"-l{name}" for name in libraries],
    ]


def _compile(part: str, output: Path) -> None:
    words = command(part, output)
    advice = (
        "install g++ 11 or later, or name a C++20 compiler in CXX. For a machine without one, run "
        "`python -m millpond.torch build` on another, and share its MILLPOND_CACHE_DIR"
    )
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    except OSError as why:
        raise Error(f"cannot run the C++ compiler {words[0]!r}: {why.strerror}; {advice}") from None
    if done.returncode != 0:
        said = "\n".join(done.stderr.splitlines()[:30])
        if re.search(r"fatal error: '?(cuda\w*|crt/\w+)\.h", said):
            advice = (
                "CUDA's headers are missing: `pip install nvidia-cuda-runtime nvidia-cuda-crt`, "
                "or set CUDA_HOME to a folder that has them in include/"
            )
        raise Error(f"compiling for PyTorch failed; {advice}\n$ {shlex.join(words)}\n{said}")


def _check_torch(part: str) -> None:
    import torch

    if sys.platform != "linux":
        raise Error("millpond.torch needs Linux")
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) <= NEWEST:
        raise Error(
            f"this millpond knows PyTorch {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, and "
            f"not {torch.__version__}; install one of those, or a millpond that knows yours"
        )
    if part == "cuda" and not torch.version.cuda:
        raise Error(
            f"PyTorch {torch.__version__} was built without CUDA; install a build with it, or ask "
            "for the CPU alone, with MILLPOND_ENABLE=cpu or enable(cuda=False, cpu=True)"
        )


def _cache() -> Path:
    if folder := os.environ.get("MILLPOND_CACHE_DIR"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "millpond/torch"


def _key() -> str:
    import torch

    build = torch.version.git_version, torch.version.cuda, torch.compiled_with_cxx11_abi()
    digest = hashlib.sha256(repr((build, platform.machine(), platform.libc_ver())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return f"torch{torch.__version__}-{digest.hexdigest()[:16]}"


def _cuda_headers(version: str) -> list[Path]:
    """Those of NVIDIA's wheels, which PyTorch's depend on, or else Triton's or a toolkit's."""
    major = version.split(".")[0]
    wheels = [f"cu{major}", "cuda_runtime", "cuda_nvcc", "cu13"]
    folders = [Path(site, "nvidia", wheel, "include") for wheel in wheels for site in sys.path]
    folders += [Path(site, "triton/backends/nvidia/include") for site in sys.path]
    toolkits = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")] + ["/usr/local/cuda"]
    folders += [Path(toolkit, "include") for toolkit in toolkits if toolkit]

    # What is in none of them may be where the compiler looks by itself.
    headers = "cuda_runtime_api.h", "crt/host_config.h"
    having = [[folder for folder in folders if (folder / name).is_file()] for name in headers]
    return [found[0] for found in having if found]
