"""Puts the CUDA test driver in the place of every NVIDIA library that this PyTorch links to.

Usage: python stand_in.py DRIVER FOLDER    `cargo xtask torch` runs this, and uses the folder.

The driver has the calls whose answers matter. This adds the symbol versions that PyTorch asks for,
and a stub for each other call: those of the libraries succeed, and those of CUDA itself fail.
"""

import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

NOT_SUPPORTED = 801
PREFIXES = r"_*cu(?!ser)|nccl|nvrtc|nvshmem|nvml"
CUDA_ITSELF = re.compile(r"_*cu(da)?[A-Z]")
# These only register kernels, logs and profiles, so they may do nothing.
HARMLESS = re.compile(r"__cuda(Un)?[rR]egister|cuLogs|cudaProfiler")


def output(*command):
    return subprocess.check_output(command, text=True)


def pinned_version(library):
    """The version that PyTorch's wheel asks for, as the library would number it."""
    for requirement in importlib.metadata.requires("torch"):
        if found := re.match(rf"nvidia-{library}-cu\d+==(\d+)\.(\d+)\.(\d+)", requirement):
            return tuple(map(int, found.groups()))
    raise LookupError(f"PyTorch does not depend on {library}")


def versions():
    cudnn, nccl = pinned_version("cudnn"), pinned_version("nccl")
    number = "{} * 10000 + {} * 100 + {}".format
    return {
        "cudnnGetVersion": f"(void) {{ return {number(*cudnn)}; }}",
        "cudnnGetCudartVersion": "(void) { return 13000; }",
        "cudnnGetProperty": "(int n, int *o) { *o = (int[]){%d, %d, %d}[n]; return 0; }" % cudnn,  # noqa: UP031
        "cublasLtGetVersion": "(void) { return 130000; }",
        "ncclGetVersion": f"(int *o) {{ *o = {number(*nccl)}; return 0; }}",
        "nvrtcVersion": "(int *major, int *minor) { *major = 13; *minor = 0; return 0; }",
    }


def stub(name):
    if CUDA_ITSELF.match(name) and not HARMLESS.match(name):
        return f'() {{ fputs("CUDA test driver: no {name}\\n", stderr); return {NOT_SUPPORTED}; }}'
    return "() { return 0; }"


def make(driver, folder):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    libraries = [p for p in torch.glob("lib/lib*.so") if re.match("lib(c10|torch|caffe2)", p.name)]
    wanted = dict(re.findall(rf" [Uw] ((?:{PREFIXES})\w+)@?(\S*)", output("nm", "-Du", *libraries)))
    # These are looked up at run time.
    looked_up = (torch / "include/c10/cuda/driver_api.h").read_text()
    names = {*wanted, "nvmlInit", *re.findall(r"\b_\(((?:cu|nvml)\w+)", looked_up)}
    present = set(output("nm", "-Dj", "--defined-only", driver).split())
    names = {name for name in names if name not in present and f"{name}_v2" not in present}
    bodies = {name: stub(name) for name in sorted(names)} | versions()
    by_version = defaultdict(list)
    for name, version in wanted.items():
        by_version[version].append(name)
    by_version.pop("", None)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    shutil.copy(driver, folder / "libcuda.so")
    (folder / "libcuda.so.1").symlink_to("libcuda.so")
    source = "#include <stdio.h>\n" + "".join(f"long {n}{body}\n" for n, body in bodies.items())
    (folder / "stubs.c").write_text(source)
    script = (f"{version} {{ {'; '.join(group)}; }};\n" for version, group in by_version.items())
    (folder / "stubs.map").write_text("".join(script))
    link = ["-Wl,--version-script=stubs.map,--undefined-version,--no-as-needed", "-L.", "-lcuda"]
    subprocess.run(
        ["cc", "-shared", "-fPIC", "stubs.c", "-o", "stubs.so", *link], cwd=folder, check=True
    )
    needed = re.findall(r"NEEDED.*\[(lib(?:cu|nccl|nv).*)\]", output("readelf", "-d", *libraries))
    for name in {*needed, "libnvidia-ml.so.1"} - {"libcuda.so.1"}:
        (folder / name).symlink_to("stubs.so")


if __name__ == "__main__":
    make(Path(sys.argv[1]), Path(sys.argv[2]))
