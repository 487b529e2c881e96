"""Writes constraints.txt. Versions that it already holds are kept where they can be; delete a line to move it."""

import re
import subprocess
import sys
from pathlib import Path

LOCK = Path(__file__).resolve().parents[1] / "constraints.txt"
HEADER = "# The versions that are tested, and that both images are built from. `make lock` writes this file.\n"
# Each build of torch names its own.
_LEFT_TO_TORCH = re.compile(r"(nvidia-.*|cuda-.*|triton|setuptools|sympy|mpmath|trainmaster)==")

if __name__ == "__main__":
    extras = [f"--extra={name}" for name in ("operator", "peers", "dev")]
    command = ["pip", "compile", "--quiet", "--no-header", "--no-annotate", "--python-version=3.11", "--universal"]
    subprocess.run(
        [sys.executable, "-m", "uv", *command, *extras, "pyproject.toml", f"--output-file={LOCK}"], check=True
    )
    lines = [line for line in LOCK.read_text().splitlines(keepends=True) if not _LEFT_TO_TORCH.match(line)]
    LOCK.write_text(HEADER + "".join(lines))
