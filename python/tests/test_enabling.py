"""Switching on, and each way in which that can fail."""

import multiprocessing
import os
import subprocess
from pathlib import Path

import torch
from support import python, raises

import millpond
from millpond.torch import _build

BACKEND = "import torch; print(torch.cuda.get_allocator_backend())"


def test_torch_is_imported_only_when_asked_and_enabling_twice_is_harmless():
    script = """if True:
        import sys, millpond.torch
        assert not millpond.torch.is_enabled() and "torch" not in sys.modules
        millpond.torch.enable()
        import torch
        kept = torch.empty(8, device="cuda")
        millpond.torch.enable()
        assert millpond.torch.is_enabled() and torch.cuda.get_allocator_backend() == "millpond"
    """
    for value in "0", "1":
        python("-c", script, MILLPOND_ENABLE=value)


def test_installing_the_package_alone_changes_nothing():
    assert python("-c", BACKEND, MILLPOND_ENABLE="").endswith("native\n")


def test_too_late_is_an_error_that_leaves_pytorch_working():
    script = """if True:
        import torch, millpond.torch
        torch.cuda.set_device(0)
        try:
            millpond.torch.enable()
        except millpond.Error as error:
            print(error, millpond.torch.is_enabled(), torch.empty(8, device="cuda").numel())
    """
    assert python("-c", script, MILLPOND_ENABLE="0").endswith("MILLPOND_ENABLE=1 False 8\n")


def test_a_bad_setting_is_named():
    for variable, value, text in [
        ("MILLPOND_CONF", "limt=1GiB", '"limt": no such key'),
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", "take `backend:` out"),
        ("MILLPOND_ENABLE", "gpu", "set it to 1, 0, cuda"),
        ("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "1", "unset it"),
    ]:
        assert text in python("-c", BACKEND, succeeds=False, **{variable: value})


def test_pytorchs_own_settings_do_no_harm_and_its_fraction_holds():
    script = "import torch; torch.ones(8).cuda(); torch.empty(1 << 30, device='cuda')"
    settings = "backend:native,expandable_segments:True,per_process_memory_fraction:0.01"
    said = python("-c", script, succeeds=False, PYTORCH_CUDA_ALLOC_CONF=settings)
    assert "millpond: out of memory on cuda:0: asked for 4 GiB under a limit" in said, said


def test_a_missing_or_failing_compiler_is_an_error_that_leaves_nothing_behind():
    os.environ["MILLPOND_CACHE_DIR"] = "cache"
    for compiler, text in ("no-such-compiler", "cannot run"), ("false", "failed"):
        os.environ["CXX"] = compiler
        with raises(millpond.Error, text, "install g++"):
            _build.built("cuda")
    assert [file.suffix for file in Path("cache").iterdir()] == [".lock"]


def test_missing_headers_are_named():
    os.environ["MILLPOND_CACHE_DIR"] = "cache"
    os.environ["CXX"] = "sh -c 'echo fatal error: cuda_runtime_api.h: No such file >&2; exit 1'"
    with raises(millpond.Error, "pip install nvidia-cuda-runtime", "CUDA_HOME"):
        _build.built("cuda")


def test_a_cache_that_cannot_be_written_or_loaded_is_an_error():
    Path("file").touch()
    os.environ["MILLPOND_CACHE_DIR"] = "file/cache"
    with raises(millpond.Error, "set MILLPOND_CACHE_DIR"):
        _build.built("cuda")
    os.environ["MILLPOND_CACHE_DIR"] = "cache"
    _build.built("cpu").write_bytes(b"")
    with raises(millpond.Error, "delete it"):
        _build.load("cpu")


def test_an_unknown_pytorch_is_refused():
    for torch.__version__ in "2.10.0", "2.17.0.dev20270101", "3.11.0":
        with raises(millpond.Error, "2.11 to 2.16", torch.__version__):
            _build.built("cuda")


def test_eight_ranks_that_start_at_once_compile_once_and_then_need_no_compiler():
    Path("compile").write_text('#!/bin/sh\necho >>count\nexec c++ "$@"\n')
    os.environ.update(MILLPOND_CACHE_DIR="cache", CXX="sh compile")
    with multiprocessing.get_context("fork").Pool(8) as ranks:
        [path] = set(ranks.map(_build.built, ["cpu"] * 8, chunksize=1))
    assert Path("count").read_text() == "\n"
    os.environ["CXX"] = "no-such-compiler"
    assert _build.built("cpu") == path and _build.load("cpu").millpond_torch_install_cpu


def test_the_command_builds_ahead():
    paths = python("-m", "millpond.torch", "build", MILLPOND_ENABLE="0").splitlines()[-2:]
    assert [Path(path) for path in paths] == [_build.built("cuda"), _build.built("cpu")]


def test_the_sources_compile_with_no_warning():
    for part in "cuda", "cpu":
        command = _build.command(part, Path("unused.so"))
        subprocess.run([*command, "-fsyntax-only", "-Wall", "-Wextra", "-Werror"], check=True)
