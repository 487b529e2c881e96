"""Gives an exception a name and a line of advice."""

import errno
import hashlib
import re
import traceback

from trainmaster.api.reasons import Failure, Reason

_LESS_MEMORY = (
    "Lower training.sequenceLength, leave microBatchSize and activationCheckpointing to the planner, or add GPUs."
)
_STORAGE_ADVICE = (
    "Free some space or enlarge the volume, or lower checkpoints.keepLast. Committed checkpoints are intact."
)

_COMPILER = ("torch._dynamo.exc", "torch._dynamo.convert_frame", "torch._inductor", "torch._functorch._aot", "triton")
# Matched against "ExceptionType: text", since torch raises plain RuntimeErrors for most of these.
_PATTERNS = (
    (
        r"^(EndpointConnection|ConnectTimeout|ReadTimeout|ConnectionClosed)Error",
        Reason.STORAGE_UNREACHABLE,
        "Check the network to S3.",
    ),
    (r"No space left on device|Disk quota exceeded|unexpected pos \d+ vs", Reason.STORAGE_FULL, _STORAGE_ADVICE),
    (
        r"^OutOfMemoryError|(?i:cuda).{0,40}out of memory|_STATUS_ALLOC_FAILED|Failed to CUDA calloc",
        Reason.GPU_OUT_OF_MEMORY,
        _LESS_MEMORY,
    ),
    (
        r"^MemoryError|can't allocate memory",
        Reason.HOST_OUT_OF_MEMORY,
        "Raise resources.memory, or set checkpoints.background to false.",
    ),
    (
        r"no kernel image|driver version is insufficient|driver on your system is too old|unsupported toolchain",
        Reason.INVALID_SPEC,
        "spec.image: its torch was not built for this card or driver. `trainmaster doctor` says what would do.",
    ),
    (
        r"device-side assert",
        Reason.CRASHED,
        "An index was out of range, such as a token id or a position. CUDA_LAUNCH_BLOCKING=1 in env shows where.",
    ),
    (
        r"CUDA error|ECC error|unhandled cuda error",
        Reason.GPU_FAULT,
        "If it recurs on one node, have that node checked.",
    ),
    (
        r"^Dist(Backend|Network|Store)Error|gloo.*(Connection|Timed out|Read error|Socket|Broken pipe|timeout)|NCCL",
        Reason.COLLECTIVE_FAILED,
        "Another rank ended, or the network between the nodes failed.",
    ),
)


def name_failure(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    # Distributed checkpoints wrap each rank's exception in one of their own.
    if wrapped := getattr(error, "failures", None):
        return name_failure(next(iter(wrapped.values()))[0])
    text = f"{type(error).__name__}: {error}"
    summary = text.strip().splitlines()[0][:600].rstrip(".")
    unknown = (Reason.CRASHED, "The pod's log has the traceback.")
    reason, advice = next((named for pattern, *named in _PATTERNS if re.search(pattern, text, re.DOTALL)), unknown)
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        reason, advice = Reason.HOST_OUT_OF_MEMORY, "Raise resources.memory."
    elif ((reason, advice) == unknown or reason is Reason.INVALID_SPEC) and _came_from_the_compiler(error):
        reason, advice = Reason.COMPILE_FAILED, "Set training.compile to false, or leave it out."
    signature = hashlib.sha256(summary.encode(errors="replace")).hexdigest()[:16]
    return Failure(Reason.named(reason), f"{summary}. {advice}", signature if reason is Reason.CRASHED else None)


def _came_from_the_compiler(error: BaseException) -> bool:
    """Or from code that it made. Its own errors leave its frames out of their tracebacks."""
    frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(_COMPILER) for module in (type(error).__module__, *frames))
