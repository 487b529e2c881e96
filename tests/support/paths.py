import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
QUICKSTART = ROOT / "examples/quickstart"
TRAINMASTER = Path(sys.executable).with_name("trainmaster")


def external(name):
    """A third party's file that is not ours to ship. docs/development.md lists them."""
    return Path(os.environ.get("TRAINMASTER_TEST_FILES") or ROOT.parent / "shared", name)


def require_external(name):
    if not external(name).exists():
        pytest.skip(f"{external(name)} is absent; set TRAINMASTER_TEST_FILES to a folder that has {name}")
    return external(name)


def path_with_vllm():
    """A PATH on which `vllm` is the stand-in, or the program in the folder that TRAINMASTER_TEST_VLLM names."""
    folder = os.environ.get("TRAINMASTER_TEST_VLLM") or ROOT / "tests/support/vllm"
    return f"{folder}:{Path(sys.executable).parent}:/usr/bin:/bin"
