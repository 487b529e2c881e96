"""Names an exception by its cause, and adds a line of advice. Text is matched only where nothing else tells."""

import errno
import hashlib
import re
import traceback
from collections.abc import Iterator

from trainmaster.api.reasons import Failure, Reason

Named = tuple[Reason, str]

_FULL: Named = (
    Reason.STORAGE_FULL,
    "Free some space or enlarge the volume, or lower checkpoints.keepLast. Committed checkpoints are intact.",
)
_STORAGE_AWAY: Named = (Reason.STORAGE_UNREACHABLE, "If it recurs, check the storage and the network to it.")
_HUB_AWAY: Named = (Reason.DOWNLOAD_FAILED, "Check the network, or copy the files to a claim.")
_DENIED: Named = (Reason.BAD_CREDENTIALS, "Check the permissions, and that the credentials have not expired.")
_GPU_MEMORY: Named = (
    Reason.GPU_OUT_OF_MEMORY,
    "Lower training.sequenceLength, leave microBatchSize and activationCheckpointing to the planner, or add GPUs.",
)
_HOST_MEMORY: Named = (Reason.HOST_OUT_OF_MEMORY, "Raise resources.memory, or set checkpoints.background to false.")
_PEER_GONE: Named = (Reason.COLLECTIVE_FAILED, "Another rank ended, or the network between the nodes failed.")
_COMPILER_FAILED: Named = (Reason.COMPILE_FAILED, "Set training.compile to false, or leave it out.")
_UNKNOWN: Named = (Reason.CRASHED, "The pod's log has the traceback.")

_PASSING = "EIO ESTALE ETIMEDOUT EBUSY ECOMM ENOTCONN ECONNABORTED ECONNRESET EHOSTDOWN EHOSTUNREACH EREMOTEIO"
_BY_ERRNO: dict[str, Named] = {
    **dict.fromkeys(("ENOSPC", "EDQUOT", "EFBIG"), _FULL),
    **dict.fromkeys(_PASSING.split(), _STORAGE_AWAY),
    **dict.fromkeys(("EACCES", "EPERM"), _DENIED),
    "EROFS": (Reason.OUTPUT_NOT_WRITABLE, "Mount the volume for writing."),
    "ENOMEM": _HOST_MEMORY,
}
# As "package.Class", since the supervisor imports none of these packages. Subclasses count.
_BY_TYPE: dict[str, Named] = {
    "torch.OutOfMemoryError": _GPU_MEMORY,
    "builtins.MemoryError": _HOST_MEMORY,
    "botocore.ConnectionError": _STORAGE_AWAY,
    "botocore.HTTPClientError": _STORAGE_AWAY,
    "botocore.IncompleteReadError": _STORAGE_AWAY,
    "aiohttp.ClientError": _STORAGE_AWAY,
    "fsspec.FSTimeoutError": _STORAGE_AWAY,
    "httpx.TransportError": _HUB_AWAY,
    "httpx2.TransportError": _HUB_AWAY,
}
# torch raises a plain RuntimeError for most of these. Matched against "ExceptionType: text".
_BY_TEXT: dict[str, Named] = {
    r"No space left on device|Disk quota exceeded": _FULL,
    r"Input/output error|Stale file handle": _STORAGE_AWAY,
    r"(?i:cuda).{0,40}out of memory|_STATUS_ALLOC_FAILED|Failed to CUDA calloc": _GPU_MEMORY,
    r"can't allocate memory": _HOST_MEMORY,
    r"no kernel image|driver version is insufficient|driver on your system is too old|unsupported toolchain": (
        Reason.INVALID_SPEC,
        "spec.image: its torch was not built for this card or driver. `trainmaster doctor` says what would do.",
    ),
    r"device-side assert": (
        Reason.CRASHED,
        "An index was out of range, such as a token id or a position. CUDA_LAUNCH_BLOCKING=1 in env shows where.",
    ),
    r"CUDA error|ECC error|unhandled cuda error": (
        Reason.GPU_FAULT,
        "If it recurs on one node, have that node checked.",
    ),
    r"^Dist(Backend|Network|Store)Error|NCCL": _PEER_GONE,
    r"gloo.{0,500}(Connection|Timed out|Read error|Socket|Broken pipe|timeout)": _PEER_GONE,
}
_COMPILER = ("torch._dynamo.exc", "torch._dynamo.convert_frame", "torch._inductor", "torch._functorch._aot", "triton")


def name_failure(error: BaseException) -> Failure:
    causes = list(_causes(error))
    cause, named = next(((each, named) for each in causes if (named := _by_cause(each))), (None, None))
    if isinstance(error, Failure):
        # A reader that was given an I/O error may have taken it for a broken or missing file.
        if named not in (_STORAGE_AWAY, _FULL) or error.reason in (named[0], Reason.DOWNLOAD_FAILED):
            return error
    elif failure := next((each for each in causes if isinstance(each, Failure) and not named), None):
        return failure
    cause = cause or next(each for each in causes if not hasattr(each, "failures"))
    text = f"{type(cause).__name__}: {cause}"[:20_000]
    named = named or next((each for pattern, each in _BY_TEXT.items() if re.search(pattern, text, re.DOTALL)), _UNKNOWN)
    if (named == _UNKNOWN or named[0] is Reason.INVALID_SPEC) and _came_from_the_compiler(cause):
        named = _COMPILER_FAILED
    summary = text.strip().splitlines()[0][:600].rstrip(".")
    return Failure(named[0], f"{summary}. {named[1]}", _signature(cause) if named[0] is Reason.CRASHED else None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Outermost first."""
    for _ in range(20):
        if error is None:
            return
        yield error
        # Distributed checkpoints wrap each rank's exception in one of their own.
        wrapped = getattr(error, "failures", None)
        error = next(iter(wrapped.values()))[0] if wrapped else error.__cause__ or error.__context__


def _by_cause(error: BaseException) -> Named | None:
    # s3fs makes EIO of any answer that it does not know, and keeps the answer as the cause.
    for each in (error, error.__cause__):
        response = getattr(each, "response", None)
        if isinstance(response, dict) and (status := response.get("ResponseMetadata", {}).get("HTTPStatusCode")):
            return _by_status(status, _STORAGE_AWAY)
        is_azures = type(each).__module__.startswith("azure.")  # storage/ has given these an errno
        if not is_azures and (status := getattr(response, "status_code", None)):
            return _by_status(status, _HUB_AWAY)
    kinds = (f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__)
    if named := next((_BY_TYPE[kind] for kind in kinds if kind in _BY_TYPE), None):
        return named
    # Libraries written in Rust give the number in their text.
    in_text = None if isinstance(error, Failure) else re.search(r"\(os error (\d{1,4})\)", str(error))
    number = int(in_text[1]) if in_text else error.errno if isinstance(error, OSError) else None
    return _BY_ERRNO.get(errno.errorcode.get(number or 0, ""))


def _by_status(status: int, away: Named) -> Named | None:
    if status == 507:
        return _FULL
    return _DENIED if status in (401, 403) else away if status >= 500 or status in (408, 429) else None


def _signature(error: BaseException) -> str:
    """The type and the lines that it passed through. Its text may hold addresses, which differ in each process."""
    lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return hashlib.sha256(repr((type(error).__name__, lines)).encode()).hexdigest()[:16]


def _came_from_the_compiler(error: BaseException) -> bool:
    """Or from code that it made. Its own errors leave its frames out of their tracebacks."""
    frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(_COMPILER) for module in (type(error).__module__, *frames))
