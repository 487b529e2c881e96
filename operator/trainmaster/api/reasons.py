"""Why an attempt ended, and what follows from it."""

from enum import Enum, StrEnum


class Retry(Enum):
    NEVER = "never"  # the same input would fail the same way
    COUNTED = "counted"  # against runPolicy.backoffLimit
    FREE = "free"


class Reason(StrEnum):
    """In order of precedence: when pods disagree, the first listed is the root cause, and the rest follow from it."""

    retry: Retry

    def __new__(cls, word: str, retry: Retry = Retry.COUNTED) -> "Reason":
        member = str.__new__(cls, word)
        member._value_ = word
        member.retry = retry
        return member

    COMPLETED = "Completed", Retry.NEVER
    PREPARED = "Prepared", Retry.NEVER

    INVALID_SPEC = "InvalidSpec", Retry.NEVER
    NOT_ALLOWED = "NotAllowed", Retry.NEVER
    DOES_NOT_FIT = "DoesNotFit", Retry.NEVER
    OUTPUT_NOT_DURABLE = "OutputNotDurable", Retry.NEVER
    OUTPUT_NOT_SHARED = "OutputNotShared", Retry.NEVER
    START_TIMEOUT = "StartTimeout", Retry.NEVER
    DEADLINE_EXCEEDED = "DeadlineExceeded", Retry.NEVER

    SOURCE_FAILED = "SourceFailed", Retry.NEVER
    CIRCULAR_SOURCE = "CircularSource", Retry.NEVER

    SOURCE_CHANGED = "SourceChanged", Retry.NEVER
    BAD_CREDENTIALS = "BadCredentials", Retry.NEVER
    MODEL_NOT_FOUND = "ModelNotFound", Retry.NEVER
    UNSUPPORTED_MODEL = "UnsupportedModel", Retry.NEVER
    DATA_NOT_FOUND = "DataNotFound", Retry.NEVER
    BAD_DATA = "BadData", Retry.NEVER
    OUTPUT_CONFLICT = "OutputConflict", Retry.NEVER
    OUTPUT_NOT_WRITABLE = "OutputNotWritable", Retry.NEVER
    CHECKPOINT_CORRUPT = "CheckpointCorrupt", Retry.NEVER
    STORAGE_FULL = "StorageFull", Retry.NEVER
    NON_FINITE_LOSS = "NonFiniteLoss", Retry.NEVER
    FUNCTION_FAILED = "FunctionFailed", Retry.NEVER
    NO_REWARD_SIGNAL = "NoRewardSignal", Retry.NEVER
    EVALUATION_FAILED = "EvaluationFailed", Retry.NEVER
    GPU_OUT_OF_MEMORY = "GpuOutOfMemory", Retry.NEVER
    HOST_OUT_OF_MEMORY = "HostOutOfMemory", Retry.NEVER

    COMPILE_FAILED = "CompileFailed", Retry.NEVER
    SUSPENDED = "Suspended", Retry.FREE
    SPEC_CHANGED = "SpecChanged", Retry.FREE
    REQUEUED = "Requeued", Retry.FREE
    PARTIAL_START = "PartialStart", Retry.FREE
    RESIZED = "Resized", Retry.FREE
    EVICTED = "Evicted", Retry.COUNTED
    PREEMPTED = "Preempted", Retry.FREE

    NODE_LOST = "NodeLost", Retry.COUNTED
    GPU_FAULT = "GpuFault", Retry.COUNTED
    DOWNLOAD_FAILED = "DownloadFailed", Retry.COUNTED
    STORAGE_UNREACHABLE = "StorageUnreachable", Retry.COUNTED
    PUBLISH_FAILED = "PublishFailed", Retry.COUNTED
    ROLLOUT_SERVER_FAILED = "RolloutServerFailed", Retry.COUNTED
    REPLANNED = "Replanned", Retry.COUNTED
    CRASHED = "Crashed", Retry.COUNTED
    STALLED = "Stalled", Retry.COUNTED
    LOST = "Lost", Retry.COUNTED
    COLLECTIVE_FAILED = "CollectiveFailed", Retry.COUNTED

    @property
    def is_success(self) -> bool:
        return self in (Reason.COMPLETED, Reason.PREPARED)

    @property
    def precedence(self) -> int:
        return list(Reason).index(self)


class Failure(Exception):
    """A fault with a name, and a message that says what to change."""

    def __init__(self, reason: Reason, message: str, signature: str | None = None) -> None:
        """`signature` identifies an error of the program's own, which no other node would cure."""
        super().__init__(reason, message, signature)
        self.signature = signature
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message
