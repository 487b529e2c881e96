"""Reads a chat row, in OpenAI's or ShareGPT's layout, into one form that no template has a say in."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from trainmaster.api.base import Json
from trainmaster_trainer.data.chats.marks import MASK_END, MASK_START
from trainmaster_trainer.data.rows import Row

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_WEIGHTS = ("weight", "loss_weight", "loss_mask", "loss", "train", "training", "trainable")
_PASSED_ON = ("name", "tool_call_id")
_KNOWN = {"role", "from", "content", "value", "tool_calls", "function_call", "tool_responses", "masked"}
_KNOWN |= {*REASONING_KEYS, *_WEIGHTS, *_PASSED_ON}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any
    text: str  # the arguments as JSON, as the row has them if it has them as text
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str
    content: str  # without any reasoning
    reasoning: str = ""
    inline: str | None = None  # the whole text as the row has it, if its reasoning is in there
    calls: tuple[Call, ...] = ()
    extra: Json = field(default_factory=dict)
    is_trained: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Json] | None
    options: Json  # for the template

    @property
    def length(self) -> int:
        return sum(len(message.content) + len(message.reasoning) for message in self.messages)


def _is_marked_good(row: Row, mark: Any, what: str, otherwise: str) -> bool:
    spelling = str(mark).strip().lower()
    try:
        weight = float({"true": "1", "false": "0"}.get(spelling, spelling))
    except ValueError:
        raise row.error(f"{what} must be 0, 1, true or false. Make it so{otherwise}.") from None
    if not (weight <= 0 or weight == 1):
        raise row.error(
            f"{what} is {spelling[:40]}, but an answer is trained on in full or not at all. Make it 1 or 0{otherwise}."
        )
    return weight == 1


def _may_train(row: Row, holder: Json, where: str) -> bool:
    keys = (key for key in (*_WEIGHTS, "masked") if holder.get(key) is not None)
    marks = {key: _is_marked_good(row, holder[key], f"{where}: {key}", ", or remove it") for key in keys}
    return all(mark != (key == "masked") for key, mark in marks.items())


def has_no_weight(row: Row) -> bool:
    """A row's own `weight` column counts as a turn's does."""
    mark = row.as_text(row.get("weight"), "weight").strip()
    return bool(mark) and not _is_marked_good(row, mark, "weight", ", or set ignoreColumns: [weight] on this source")


def _content(row: Row, value: Any, where: str, is_answer: bool) -> tuple[str, str, bool]:
    """The text, any reasoning among its parts, and whether all of the text is masked."""
    if not isinstance(value, list):
        return row.as_text(value, where), "", False
    texts, thoughts, masks = [], [], []
    for part in ({"text": part} if isinstance(part, str) else part for part in value):
        kind = str(part.get("type", "text")) if isinstance(part, dict) else ""
        keys = [key for key in (kind, "text", "value", "content") if kind and key in part]
        if not keys or kind not in ("text", "input_text", "output_text", "thinking", "reasoning"):
            raise row.error(f"{where} has a part that is not text, and this model and task read only text.")
        text = row.as_text(part[keys[0]], where)
        if kind in ("thinking", "reasoning"):
            thoughts.append(text)
        elif core := text.strip():
            masks.append(is_answer and not _may_train(row, part, where))
            texts.append(text.replace(core, MASK_START + core + MASK_END) if masks[-1] else text)
        else:
            texts.append(text)
    return "".join(texts), "".join(thoughts), bool(masks) and all(masks)


def _calls(row: Row, calls: Any, where: str) -> tuple[Call, ...]:
    found = []
    for call in (row.structured(each, where) for each in (calls if isinstance(calls, list) else [calls])):
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise row.error(f"{where}: a tool call needs a name and arguments.")
        given = function.get("arguments", function.get("parameters"))
        arguments = row.structured(given, f"{where}: a tool call's arguments")
        arguments = {} if arguments is None else arguments
        text = (
            given
            if isinstance(given, str) and given.strip()
            else json.dumps(arguments, ensure_ascii=False, default=str)
        )
        found.append(Call(function["name"], arguments, text, row.as_text(call.get("id"), where) or None))
    return tuple(found)


def _with_inline_reasoning(message: Message) -> Message:
    """Some data sets leave out the opening tag, because the generation prompt has it."""
    before, closed, answer = message.content.partition("</think>")
    reasoning = before.lstrip().removeprefix("<think>")
    if not closed or "<think>" in reasoning or message.reasoning:
        return message
    return replace(message, content=answer.lstrip("\n"), reasoning=reasoning.strip("\n"), inline=message.content)


def _messages(row: Row, turn: Any, where: str) -> list[Message]:
    if isinstance(turn, str) and turn.lstrip().startswith("{"):
        turn = row.structured(turn, where)
    if not isinstance(turn, dict):
        raise row.error(f"{where} must be an object with role and content, or with from and value.")
    speaker = str(turn.get("role", turn.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise row.error(f"{where} has role {speaker[:40]}. Use system, user, assistant or tool; or human and gpt.")
    role, said, calls = (
        _ROLES[speaker],
        turn.get("content", turn.get("value")),
        turn.get("tool_calls") or turn.get("function_call"),
    )
    if speaker in ("function_call", "tool_call"):
        said, calls = "", said
    if unknown := [key for key, value in turn.items() if key not in _KNOWN and value is not None]:
        if said is None and not calls:
            raise row.error(f"{where} has no content or value. Its keys are: {', '.join(turn)[:200]}.")
        named = {f"{where.partition('[')[0]}[].{key[:64]}": turn[key] for key in unknown[:20]}
        row.columns.seen.update(dict.fromkeys(named))
        row.columns.in_turns |= {name: value for name, value in named.items() if value != said}
    if role == "tool" and isinstance(said, dict):
        said = json.dumps(said, ensure_ascii=False, default=str)
    content, thought, is_masked = _content(row, said, where, role == "assistant")
    extra = {key: row.as_text(turn[key], where) for key in _PASSED_ON if turn.get(key) is not None}
    calls = row.structured(calls, f"{where}'s tool calls")
    thoughts = {row.as_text(turn.get(key), f"{where}.{key}") for key in REASONING_KEYS} | {thought}
    thoughts = {each for each in thoughts if each.strip()}
    if role != "assistant":
        if calls or thoughts:
            raise row.error(f"{where} has tool calls or reasoning, which only an assistant's turn can have.")
        return [Message(role, content, extra=extra)]
    if len(thoughts) > 1:
        raise row.error(f"{where} has different reasoning under two keys. Keep one.")
    has_target = bool(calls or thoughts or (content.strip() and not is_masked))
    is_trained = _may_train(row, turn, where) and has_target
    message = Message(
        role, content, "".join(thoughts), None, _calls(row, calls, where) if calls else (), extra, is_trained
    )
    return [_with_inline_reasoning(message), *_results(row, turn.get("tool_responses") or [], where)]


def _results(row: Row, responses: Any, where: str) -> list[Message]:
    """Gemma's layout has them inside the assistant's turn."""
    if not isinstance(responses, list) or not all(isinstance(each, dict) for each in responses):
        raise row.error(f"{where}: tool_responses must be a list of objects with name and response.")
    turns = ({"role": "tool", "name": each.get("name"), "content": each.get("response")} for each in responses)
    return [message for turn in turns for message in _messages(row, turn, where)]


def read_messages(row: Row, turns: Any, column: str) -> list[Message]:
    turns = row.structured(turns, column) or []
    if not isinstance(turns, list):
        raise row.error(f"{column} must be a list of messages.")
    return [message for number, turn in enumerate(turns) for message in _messages(row, turn, f"{column}[{number}]")]


def as_turns(value: Any, role: str) -> list[Any]:
    """For a column that may hold text, one message or several."""
    if isinstance(value, list | dict):
        return value if isinstance(value, list) else [value]
    return [] if value is None or value == "" else [{"role": role, "content": value}]


def as_context(messages: list[Message]) -> list[Message]:
    return [replace(message, is_trained=False) for message in messages]


def conversation_of(row: Row, messages: list[Message], joins_systems: bool) -> Conversation:
    """With what the row's other columns add."""
    if (system := row.as_text(row.get("system"), "system")).strip() and messages:
        if messages[0].role != "system":
            messages = [Message("system", system), *messages]
        elif joins_systems and system.strip() not in messages[0].content:
            messages = [replace(messages[0], content=f"{system}\n\n{messages[0].content}".strip()), *messages[1:]]
    tools = row.structured(row.get("tools") or row.get("functions"), "tools") or []
    tools = [row.structured(tool, "tools") for tool in tools] if isinstance(tools, list) else [None]
    if not all(isinstance(tool, dict) for tool in tools):
        raise row.error("tools must be a list of function descriptions.")
    options = row.structured(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise row.error("chat_template_kwargs must be an object.")
    wrapped = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return Conversation(messages, wrapped or None, options)
