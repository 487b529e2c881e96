"""Reads a chat row, in OpenAI's or ShareGPT's layout, as the messages that chat templates take."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from trainmaster.api.base import Json
from trainmaster_trainer.data.rows import Row

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    trained: list[int]  # indices of messages
    tools: list[Json] | None

    @property
    def length(self) -> int:
        return sum(len(message["content"]) for message in self.messages)


class Turn(NamedTuple):
    message: Json
    is_trained: bool  # whether the row allows it


def _structured(row: Row, value: Any, what: str) -> Any:
    """Tables, and many files, hold nested values as JSON text."""
    parsed = row.structured(value, what)
    return parsed if isinstance(value, str) else _without_nulls(parsed)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _content(row: Row, value: Any, where: str) -> str:
    if not isinstance(value, list):
        return row.as_text(value, where)
    if not all(isinstance(part, dict) and "text" in part for part in value):
        raise row.error(f"{where} has a part that is not text. Only text can be trained on.")
    return "".join(row.as_text(part["text"], where) for part in value)


def _tool_calls(row: Row, calls: Any, where: str) -> list[Json]:
    found = []
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise row.error(f"{where}: a tool call needs a name and arguments.")
        # Templates serialize the arguments themselves, and would quote OpenAI's JSON text a second time.
        arguments = _structured(row, function.get("arguments"), f"{where}: a tool call's arguments") or {}
        entry = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        found.append(entry | ({"id": call["id"]} if "id" in call else {}))
    return found


def _message(row: Row, turn: Any, where: str) -> Json:
    if not isinstance(turn, dict):
        raise row.error(f"{where} must be an object with role and content, or with from and value.")
    speaker = str(turn.get("role", turn.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise row.error(f"{where} has role {speaker[:40]}. Use system, user, assistant or tool; or human and gpt.")
    said, calls = turn.get("content", turn.get("value")), turn.get("tool_calls") or turn.get("function_call")
    if speaker == "function_call":
        said, calls = "", said
    if said is None and not calls and set(turn) - {"role", "from", "content", "value"}:
        raise row.error(f"{where} has no content or value. Its keys are: {', '.join(turn)[:200]}.")
    message: Json = {key: turn[key] for key in ("name", "tool_call_id", "reasoning_content", "thinking") if key in turn}
    message |= {"role": _ROLES[speaker], "content": _content(row, said, where)}
    if calls := _structured(row, calls, f"{where}'s tool calls"):
        message["tool_calls"] = _tool_calls(row, calls, where)
    return message


def read_turns(row: Row, turns: Any, column: str) -> list[Turn]:
    turns = _structured(row, turns, column) or []
    if not isinstance(turns, list):
        raise row.error(f"{column} must be a list of messages.")
    return [
        Turn(_message(row, turn, f"{column}[{number}]"), turn.get("weight", 1) != 0)
        for number, turn in enumerate(turns)
    ]


def read_conversation(row: Row, column: str, context: str | None = None) -> Conversation | None:
    """`context` names a column of messages that come first and are not trained on."""
    earlier = read_turns(row, row.value(context), context) if context else []
    return conversation_of(
        row, [Turn(turn.message, False) for turn in earlier] + read_turns(row, row.value(column), column)
    )


def conversation_of(row: Row, turns: list[Turn]) -> Conversation | None:
    system = row.as_text(row.get("system"), "system")
    if system.strip() and turns and turns[0][0]["role"] != "system":
        turns = [Turn({"role": "system", "content": system}, False), *turns]
    trained = [
        number
        for number, (message, allowed) in enumerate(turns)
        if allowed and message["role"] == "assistant" and (message["content"].strip() or "tool_calls" in message)
    ]
    return Conversation([message for message, _ in turns], trained, read_tools(row)) if trained else None


def read_tools(row: Row) -> list[Json] | None:
    tools = _structured(row, row.get("tools"), "tools") or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise row.error("tools must be a list of function descriptions.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None
