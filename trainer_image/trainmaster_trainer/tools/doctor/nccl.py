"""An all-reduce over this machine's GPUs: its result, its bandwidth and the transport that NCCL chose."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from trainmaster.planning.gpus import card_named
from trainmaster_trainer.tools.doctor.check import Check

_BYTES = 256 << 20
_ROUNDS = 10
_SECONDS = 60
_SLOW = 1 / 3  # of what the planner expects of the card's links


def transports(log: str) -> list[str]:
    """From lines such as `Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM`."""
    return sorted(set(re.findall(r" via (P2P|SHM|NET/\w+)", log)))


def check_nccl(gpus: int, folder: Path) -> Check:
    if gpus < 2:
        return Check.skipped("NCCL", "It needs two GPUs.")
    logging = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(folder / "nccl-%p.log")}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(gpus), str(folder)],
            env=os.environ | logging | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if rank else subprocess.PIPE,
            text=True,
        )
        for rank in range(gpus)
    ]
    try:
        errors = ranks[0].communicate(timeout=_SECONDS)[1]
    except subprocess.TimeoutExpired:
        errors = f"It hung for {_SECONDS} s."
    for rank in ranks:
        rank.kill()
        rank.wait()
    change = "Run `nvidia-smi topo -m`. Check NVLink's fabric manager, that ACS is off, and any NCCL_ variables."
    if not (folder / "nccl.json").exists():
        return Check.of("NCCL", False, f"An all-reduce failed. {errors.strip()[-400:]}", change)
    measured = json.loads((folder / "nccl.json").read_text())
    used = transports("".join(log.read_text(errors="replace") for log in folder.glob("nccl-*.log")))
    card, speed = card_named(torch.cuda.get_device_name()), measured["busBytesPerSecond"]
    found = f"{speed / 1e9:.1f} GB/s over {', '.join(used) or 'a transport that it did not name'}."
    found += f" Plans assume {card.link / 1e9:.0f}." if card else ""
    found += "" if measured["sumIsRight"] else " The sum was wrong."
    is_fast = "NET/Socket" not in used and (card is None or speed >= _SLOW * card.link)
    return Check.of("NCCL", measured["sumIsRight"] and is_fast, found, change, measured | {"transports": used})


def _measure(rank: int, size: int, folder: Path) -> None:
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=(folder / "nccl-store").as_uri(), rank=rank, world_size=size)
    numbers = torch.full((_BYTES // 4,), rank + 1.0, device="cuda")
    dist.all_reduce(numbers)
    is_right = torch.stack(numbers.aminmax()).tolist() == [size * (size + 1) / 2] * 2
    started = time.perf_counter()
    for _ in range(_ROUNDS):
        dist.all_reduce(numbers)
    torch.cuda.synchronize()
    # As nccl-tests counts it: what crosses each link of the ring.
    speed = _BYTES * 2 * (size - 1) / size * _ROUNDS / (time.perf_counter() - started)
    if rank == 0:
        (folder / "nccl.json").write_text(json.dumps({"sumIsRight": is_right, "busBytesPerSecond": round(speed)}))
    dist.destroy_process_group()


if __name__ == "__main__":
    _measure(int(os.environ["RANK"]), int(sys.argv[1]), Path(sys.argv[2]))
