"""The GPU checks and benchmarks on a host without a network: python3 -m benchmarks.gpu_host [PART...]

The host has torch and the common libraries that docs/gpu.md lists. `make gpu-kit` packs the rest. This file uses the
standard library only.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KIT = ROOT / ".gpu-kit"
_MOST_BYTES = 50 << 20
_PART_SECONDS = 590
_WHEELS = """annotated-types datasets dill httpcore2 httpx2 huggingface-hub kernels liger-kernel
lightning-utilities megatron-core torchmetrics
multiprocess peft pydantic pydantic-core ruamel.yaml tokenizers tomlkit torchao transformers trl truststore
typing-inspection"""


def _speed(name: str) -> list[str]:
    rows = os.environ.get("SQUAD") or str(ROOT / "examples/quickstart/train.jsonl")
    return ["benchmarks.speed", rows, f"--only={name}", f"--tokenizer={KIT / 'tokenizer'}"]


# The most telling first: whether it is right, then how fast it is, then how much memory it takes.
PARTS = {
    "doctor": ["trainmaster", "doctor", "--output=json"],
    "tests": ["pytest", "-q", "-m", "gpu", "--numprocesses=auto", "--maxprocesses=4", "tests/trainer/test_gpu.py"],
    **{name: _speed(name) for name in ("pretrain", "lora", "sft", "gpt", "experts", "long")},
    **{name: ["benchmarks.sharing", *_speed(name)[1:], "--runs=1"] for name in ("dpo", "system")},
    "memory": ["benchmarks.memory", "1", "4", "6", "8", "9", "11", "12", "17"],
}


def pack(python_version: str) -> None:
    """On a machine with a network, in the development environment."""
    from huggingface_hub import snapshot_download

    pip, wheels = [sys.executable, "-m", "pip", "--quiet"], KIT / "wheels"
    for stale in wheels.glob("*"):
        stale.unlink()
    choice = ["--only-binary=:all:", f"--python-version={python_version}", f"--constraint={ROOT / 'constraints.txt'}"]
    subprocess.run([*pip, "download", "--no-deps", *choice, f"--dest={wheels}", *_WHEELS.split()], check=True)
    subprocess.run([*pip, "wheel", "--no-deps", f"--wheel-dir={wheels}", ROOT], check=True)
    files = ["tokenizer.json", "tokenizer_config.json", "config.json"]
    snapshot_download("openai-community/gpt2", allow_patterns=files, local_dir=KIT / "tokenizer")
    size = sum(file.stat().st_size for file in KIT.rglob("*"))
    print(f"{KIT} holds {size / 2**20:.1f} MiB.")
    if size > _MOST_BYTES:
        sys.exit(f"That is more than {_MOST_BYTES >> 20} MiB.")


def _environment() -> dict[str, str]:
    """The wheels go into a folder of their own, once. The checkout comes before its wheel, which only names it."""
    if not (wheels := sorted(KIT.glob("wheels/*.whl"))):
        sys.exit(f"{KIT} is missing. Run `make gpu-kit` where there is a network, and copy it here with the checkout.")
    packed_at = max(int(wheel.stat().st_mtime) for wheel in wheels)
    site = Path(tempfile.gettempdir(), f"trainmaster-kit-{sys.implementation.cache_tag}-{packed_at}")
    if not site.exists():
        install = ["pip", "install", "--quiet", "--no-index", "--no-deps", f"--target={site}", *wheels]
        subprocess.run([sys.executable, "-m", *install], check=True)
    path = os.pathsep.join(map(str, (ROOT / "operator", ROOT / "trainer_image", ROOT, site)))
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def run(names: list[str]) -> bool:
    environment, codes = _environment(), []
    for name in names:
        started = time.monotonic()
        command = ["timeout", "--kill-after=5", str(_PART_SECONDS), sys.executable, "-m", *PARTS[name]]
        codes.append(subprocess.run(command, env=environment, cwd=ROOT).returncode)
        print(f"Part {name} ended with code {codes[-1]} after {time.monotonic() - started:.0f} s.", flush=True)
    return not any(codes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {', '.join(PARTS)}. Default: all, in that order.")
    parser.add_argument("--pack", metavar="PYTHON_VERSION", help="Make the kit for a host with this Python.")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if options.pack:
        pack(options.pack)
    else:
        sys.exit(0 if run(options.parts or list(PARTS)) else 1)
