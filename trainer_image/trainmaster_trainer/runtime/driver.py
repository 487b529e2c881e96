"""Lets the trainer's image run where there is no NVIDIA driver, as in the preparation pod."""

import ctypes
import importlib.util
import sys


def load_driver() -> ctypes.CDLL | None:
    """Loading it does not start CUDA."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def hide_libraries_that_need_a_driver() -> None:
    """PEFT and Megatron import Transformer Engine if it is installed, and it is linked against the driver."""
    name = "transformer_engine"
    if name not in sys.modules and importlib.util.find_spec(name) and load_driver() is None:
        sys.modules[name] = None  # type: ignore[assignment]  # Python then treats it as not installed
