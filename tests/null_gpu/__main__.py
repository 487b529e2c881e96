"""python -m tests.null_gpu [--card TYPE] [--count N] COMMAND...: runs a command on the null GPU."""

import argparse
import os

from tests.null_gpu.build import build
from tests.null_gpu.cards import card
from trainmaster.planning.gpus import CARDS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--card", choices=CARDS, default="h100-sxm")
parser.add_argument("--count", type=int, default=1)
parser.add_argument("command", nargs=argparse.REMAINDER)
options, folder = parser.parse_args(), str(build())
libraries = {"LD_LIBRARY_PATH": folder, "LD_PRELOAD": f"{folder}/libcuda.so.1", "TRITON_LIBCUDA_PATH": folder}
os.execvpe(options.command[0], options.command, os.environ | libraries | card(options.card, options.count))
