"""What can be told without training: driver, cards, compiler and the process's limits."""

import ctypes
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from trainmaster.api.units import format_bytes
from trainmaster_trainer.runtime import locked_memory
from trainmaster_trainer.runtime.driver import load_driver
from trainmaster_trainer.tools.doctor.check import Check

_INFINIBAND = Path("/dev/infiniband")
_ENOUGH = 1 << 30  # of shared memory; container runtimes give 64 MiB


def check_driver() -> Check:
    if not torch.version.cuda:
        return Check.of(
            "driver",
            False,
            f"No GPU can be used: torch {torch.__version__} has no CUDA.",
            "Install a CUDA build of torch.",
        )
    if (driver := load_driver()) is None:
        change = "Run this on a GPU host; in a pod, ask for nvidia.com/gpu."
        return Check.of("driver", False, "No GPU was found: there is no NVIDIA driver.", change)
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    offered, needed = (version.value // 1000, version.value % 1000 // 10), int(torch.version.cuda.partition(".")[0])
    return Check.of(
        "driver",
        offered[0] >= needed,  # within a major version, a newer runtime works on an older driver
        f"The driver offers CUDA {offered[0]}.{offered[1]}, and torch was built for {torch.version.cuda}.",
        f"Upgrade the driver to one for CUDA {needed}, or use an image whose torch was built for CUDA {offered[0]}.",
    )


def has_kernels(capability: tuple[int, int], built_for: list[str]) -> bool:
    """Machine code runs on later cards of its generation. PTX, listed as compute_, runs on any later card."""
    for name in built_for:
        kind, _, digits = name.partition("_")
        built = divmod(int(digits.rstrip("af")), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def check_cards() -> Check:
    if not torch.cuda.is_available():
        change = "Check nvidia-smi and CUDA_VISIBLE_DEVICES; in a pod, ask for nvidia.com/gpu."
        return Check.of("cards", False, "No GPU was found.", change)
    cards = [torch.cuda.get_device_properties(number) for number in range(torch.cuda.device_count())]
    names = [f"{card.name} ({format_bytes(card.total_memory)}, sm_{card.major}{card.minor})" for card in cards]
    built_for = torch.cuda.get_arch_list()
    listed = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return Check.of(
        "cards",
        all(has_kernels((card.major, card.minor), built_for) for card in cards),
        f"{listed}. torch has kernels for {', '.join(built_for)}.",
        "Use an image whose torch was built for this card.",
    )


def check_compiler() -> Check:
    compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return Check.of(
        "compiler",
        bool(compiler) and has_headers,
        f"C compiler: {compiler or 'none'}. Python's headers: {'present' if has_headers else 'missing'}.",
        "Add gcc and Python's headers to the image. Triton needs both, and jobs run uncompiled without them.",
    )


def check_locked_memory() -> Check:
    limit, has_rdma = locked_memory.raise_limit(), _INFINIBAND.exists()
    need = "InfiniBand needs it." if has_rdma else "Only InfiniBand and EFA need more, and there is no such device."
    return Check.of(
        "locked memory",
        limit is None or limit >= locked_memory.ENOUGH_BYTES or not has_rdma,
        "Unlimited." if limit is None else f"{format_bytes(limit)}. {need}",
        locked_memory.ADVICE,
    )


def check_shared_memory(gpus: int) -> Check:
    free = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").exists() else 0
    return Check.of(
        "/dev/shm",
        free >= _ENOUGH or gpus < 2,
        f"{format_bytes(free)} free. NCCL uses it between the GPUs of a node.",
        "Mount an emptyDir with medium Memory there, as training pods do; with docker, pass --shm-size=8g.",
    )
