"""Builds the null GPU for the CUDA build of torch in this environment."""

import hashlib
import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

SOURCES = sorted(Path(__file__).with_name("device").iterdir())
_STOOD_IN_FOR = r"(__cuda|cuda[A-Z]|cublas|cudnnBackend|cudnn[GS]etStream|cudnnDestroy$|nccl[A-Z]|cu[A-Z])"
# NVML only has to know the number of cards.
_NVML = """
#include <stdlib.h>
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int* count) { *count = atoi(getenv("NULL_COUNT") ?: "1"); return 0; }
"""


def _symbols(*arguments):
    listing = subprocess.check_output(["nm", "--format=just-symbols", *arguments], text=True)
    return {line.partition("@")[0] for line in listing.splitlines()}


def _succeeding(names):
    return "".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(names))


def build():
    """The folder of libcuda.so.1 and libnvidia-ml.so.1."""
    site = Path(importlib.util.find_spec("torch").origin).parents[1]
    inputs = (
        b"".join(file.read_bytes() for file in (*SOURCES, Path(__file__)))
        + importlib.metadata.version("torch").encode()
    )
    folder = Path(sys.prefix, "null-gpu", hashlib.sha256(inputs).hexdigest()[:12])
    if (folder / "libnvidia-ml.so.1").exists():
        return folder
    if not (header := site / "nvidia/cu13/include/cuda.h").exists():
        sys.exit("The null GPU needs torch's build for CUDA 13. `make test-gpu-path` installs it.")
    folder.mkdir(parents=True, exist_ok=True)

    def run(*command):
        subprocess.run(command, check=True, cwd=folder)

    includes = (header.parent, site / "triton/backends/nvidia/include", *site.glob("nvidia/[cn][uc]*/include"))
    flags = ["-std=gnu++17", "-O1", "-fPIC", "-w", *(f"-I{path}" for path in includes)]
    run("g++", *flags, "-c", *(file for file in SOURCES if file.suffix == ".cpp"))
    objects = [folder / f"{file.stem}.o" for file in SOURCES if file.suffix == ".cpp"]

    # Every other function that torch imports, or that the driver has, only succeeds.
    wanted = _symbols("--dynamic", "--undefined-only", *site.glob("torch/lib/*.so"))
    wanted = {name for name in wanted if re.match(_STOOD_IN_FOR, name)}
    wanted |= set(re.findall(r"\bcu[A-Z]\w+", header.read_text()))
    defined = _symbols("--defined-only", *objects)
    # cuGetProcAddress prefers a _v2, which must not hide a function that is defined.
    (folder / "rest.c").write_text(_succeeding(wanted - defined - {f"{name}_v2" for name in defined}))
    run("gcc", "-fPIC", "-w", "-c", "rest.c")
    run(
        "g++", "-shared", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", *objects, "rest.o", "-o", "libcuda.so.1", "-ldl"
    )
    run("ln", "-sf", "libcuda.so.1", "libcuda.so")

    looked_up = set(re.findall(r"\bnvml[A-Z]\w+", (site / "torch/lib/libc10_cuda.so").read_text("latin-1")))
    (folder / "nvml.c").write_text(_NVML + _succeeding(looked_up - {"nvmlInit", "nvmlDeviceGetCount_v2"}))
    run("gcc", "-fPIC", "-w", "-shared", "nvml.c", "-o", "libnvidia-ml.so.1")
    return folder
