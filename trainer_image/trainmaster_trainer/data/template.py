"""Runs a chat template. It is a user's program, so it gets limited time and memory, and any error of its has a name."""

import contextlib
import resource
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.rows import Row

_SECONDS = 5  # of CPU time, for one rendering
_BYTES = 1 << 30
_USAGE = Path("/proc/self/statm")


class _OutOfTime(BaseException):
    """No Exception, because Jinja passes over some of those."""


def _give_up(*_: object) -> None:
    raise _OutOfTime


@contextlib.contextmanager
def _limited() -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_DATA)
    is_timed = threading.current_thread() is threading.main_thread()  # no other gets signals
    try:
        if _USAGE.exists() and before[0] == resource.RLIM_INFINITY:
            used = int(_USAGE.read_bytes().split()[5]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_DATA, (used + _BYTES, before[1]))
        if is_timed:
            signal.signal(signal.SIGVTALRM, _give_up)
            signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_DATA, before)


def render(
    tokenizer: Any, row: Row, messages: list[Json], tools: list[Json] | None, generation_prompt: bool = False
) -> str:
    if not tokenizer.chat_template:
        raise Failure(
            Reason.INVALID_SPEC,
            "spec.data.chatTemplate: the rows are chats, and this model's tokenizer has no chat template. "
            "Set one, or use the model's instruction-tuned form.",
        )
    try:
        with _limited():
            return tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=generation_prompt
            )
    except jinja2.TemplateSyntaxError as error:
        raise Failure(Reason.INVALID_SPEC, f"spec.data.chatTemplate: line {error.lineno}: {error.message}") from error
    except (_OutOfTime, MemoryError) as error:
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.data.chatTemplate: it takes over {_SECONDS} s or 1 GiB for {row.origin}. Check its loops.",
        ) from error
    except Exception as error:
        cause = (
            str(error)[:300] if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: {error}"[:300]
        )
        raise row.error(
            f"the chat template refuses this conversation ({cause}). Mend it, or set data.chatTemplate."
        ) from error
