"""Runs a chat template. It is a user's program, so it gets limited time and memory, and any error of its has a name."""

import contextlib
import resource
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.chats import marks

_SECONDS = 5  # of CPU time, for one rendering
_BYTES = 1 << 30
_RESERVED = {"messages", "conversations", "tools", "chat_template", "add_generation_prompt"}
_RESERVED |= {"continue_final_message", "return_assistant_tokens_mask"}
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


class TemplateRefusal(Exception):
    """Its text completes "the chat template ..."."""


def template_text(tokenizer: Any, has_tools: bool) -> str:
    if not tokenizer.chat_template:
        raise Failure(
            Reason.INVALID_SPEC,
            "spec.data.chatTemplate: the rows are chats, and this model's tokenizer has no chat template. "
            "Set one, or use the model's instruction-tuned form.",
        )
    named = (
        tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {"default": tokenizer.chat_template}
    )
    return (has_tools and named.get("tool_use")) or named.get("default") or next(iter(named.values()))


def render(
    template: str, messages: list[Json], tools: list[Json] | None, variables: Json, generation_prompt: bool
) -> str:
    """As `apply_chat_template` does, but a variable cannot be taken for one of that method's own options."""
    if reserved := _RESERVED.intersection(variables):
        raise TemplateRefusal(f"cannot be given the option {min(reserved)}")
    try:
        with _limited():
            (text,), _ = render_jinja_template(
                [messages], tools, chat_template=template, add_generation_prompt=generation_prompt, **variables
            )
        return marks.restored(text)
    except jinja2.TemplateSyntaxError as error:
        raise Failure(Reason.INVALID_SPEC, f"spec.data.chatTemplate: line {error.lineno}: {error.message}") from error
    except (_OutOfTime, MemoryError) as error:
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.data.chatTemplate: it takes over {_SECONDS} s or 1 GiB for one chat. Check its loops.",
        ) from error
    except Exception as error:
        cause = str(error) if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: {error}"
        raise TemplateRefusal(f"refuses this conversation ({cause[:300]})") from error
