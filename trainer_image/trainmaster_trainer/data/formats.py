"""The shapes that a fine-tuning row can have."""

import re
from dataclasses import dataclass, replace

from trainmaster.api.inputs import RowFormat
from trainmaster_trainer.data.chats.conversations import (
    Conversation,
    Message,
    as_context,
    as_turns,
    conversation_of,
    read_messages,
)
from trainmaster_trainer.data.columns import suggested_mapping
from trainmaster_trainer.data.examples import IGNORED
from trainmaster_trainer.data.rows import Row
from trainmaster_trainer.data.store import Tokenized

# When a row fits several, the first wins.
SHAPES: list[tuple[RowFormat, tuple[str, ...]]] = [
    ("squad", ("context", "question", "answers")),
    ("prompt-completion", ("prompt", "completion")),
    ("chat", ("messages",)),
    ("chat", ("conversations",)),
    ("chat", ("conversation",)),
    ("alpaca", ("instruction", "output")),
    ("text", ("text",)),
    ("tokenized", ("input_ids",)),
]
_TOKEN_MARKS = ("labels", "attention_mask", "completion_mask", "assistant_masks", "loss_mask")


@dataclass(frozen=True)
class Style:
    """How all the rows of a source are read."""

    has_template: bool = False
    as_chats: bool = False  # because some of its rows can only be chats
    reads_extras: bool = True  # context, reasoning, and a system text beside a plain prompt


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.completion)


def shapes_of(row_format: RowFormat | None) -> list[tuple[str, ...]]:
    return [columns for name, columns in SHAPES if row_format in (None, name)]


def tell_format(row: Row) -> RowFormat:
    """A format whose columns the user has mapped is preferred to one that fits by chance."""
    for name, columns in sorted(SHAPES, key=lambda shape: all(row.columns.theirs(ours) == ours for ours in shape[1])):
        if row.has(*columns):
            return name
    for ours in (ours for _, columns in SHAPES for ours in columns if row.columns.theirs(ours) != ours):
        row.value(ours)  # names a mapped column that is not there
    if row.has("chosen") or row.has("preferred_output"):
        raise row.error(
            "it is a preference pair. Set task: preference, or to train on one side, columns: {completion: chosen}."
        )
    needed = ("output",) if row.has("instruction") else ("prompt", "completion")
    mapping = suggested_mapping(row, (*needed, "system"), [name for name in row.values if name != "instruction"])
    if all(row.has(ours) or f"{ours}: " in mapping for ours in needed):
        raise row.error(
            f"its columns ({', '.join(row.values)[:400]}) fit no format. If these are meant, set {mapping}."
        )
    expected = "; ".join(f"{name} needs {', '.join(columns)}" for name, columns in SHAPES)
    raise row.error(
        f"its columns ({', '.join(row.values)[:400]}) fit no format: {expected}. Map others in `columns`."
        f"{row.header_advice}"
    )


def squad_answers(row: Row, column: str = "answers") -> tuple[str, ...]:
    """The first is trained on, and any counts as right."""
    answers = row.value(column)
    if (
        column == "answers"
        and isinstance(answers, str)
        and re.match(r"""\s*(\{\s*["'](text|answer_start)["']|\[\s*[{"'\]])""", answers)
    ):
        answers = row.structured(answers, "answers")  # a table's cell
    if isinstance(answers, dict):  # the hub's layout: lists side by side
        answers = answers.get("text", answers)
    first, *others = (
        each.get("text", each) if isinstance(each, dict) else each
        for each in (answers or [""] if isinstance(answers, list) else [answers])
    )
    return tuple(dict.fromkeys([row.as_text(first, column), *(each for each in others[:100] if isinstance(each, str))]))


def _history(row: Row) -> list[tuple[str, ...]]:
    history = row.structured(row.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise row.error("history must be a list of pairs: an instruction and its response.")
    return [tuple(row.as_text(text, "history") for text in pair) for pair in history]


def _extra(row: Row, column: str, style: Style) -> str:
    value = row.get(column) if style.reads_extras else None
    return "\n\n".join(row.as_text(each, column) for each in (value if isinstance(value, list) else [value])).strip()


def with_extras(row: Row, prompt: str, style: Style, columns: tuple[str, ...] = ("system", "context")) -> str:
    """They come before the prompt, unless it holds them already."""
    extras = (_extra(row, column, style) for column in columns)
    return "".join(f"{text}\n\n" for text in extras if text not in prompt) + prompt


def with_context(row: Row, messages: list[Message], style: Style) -> list[Message]:
    """In the user's first message."""
    context, first = _extra(row, "context", style), next((each for each in messages if each.role == "user"), None)
    if not messages or any(context in each.content for each in messages if not each.is_trained) or not context:
        return messages
    if first is None:
        return [Message("user", context), *messages]
    return [replace(each, content=f"{context}\n\n{each.content}") if each is first else each for each in messages]


def _with_reasoning(row: Row, answer: str, style: Style) -> str:
    reasoning = _extra(row, "reasoning", style).removeprefix("<think>").removesuffix("</think>").strip()
    return answer if reasoning in answer else f"<think>\n{reasoning}\n</think>\n\n{answer.lstrip()}"


def prompt_of(row: Row, row_format: RowFormat, style: Style) -> str:
    if row_format == "squad":
        return with_extras(row, f"Context: {row.text('context')} Question: {row.text('question')} Answer:", style)
    if row_format == "alpaca":
        # Stanford Alpaca's wording, which models and tools that name this format expect.
        given = with_extras(row, own := row.as_text(row.get("input"), "input"), style, ("context",))
        given = given if own.strip() else given.strip()
        paired = ", paired with an input that provides further context" if given.strip() else ""
        system = row.as_text(row.get("system"), "system").strip()
        history = "".join(f"### Instruction:\n{asked}\n\n### Response:\n{said}\n\n" for asked, said in _history(row))
        return (
            (f"{system}\n\n" if system else "")
            + f"Below is an instruction that describes a task{paired}. Write a response that appropriately completes "
            f"the request.\n\n{history}### Instruction:\n{row.text('instruction')}\n\n"
            + (f"### Input:\n{given}\n\n" if paired else "")
            + "### Response:\n"
        )
    return "" if row_format == "text" else with_extras(row, row.text("prompt"), style)


def _chat_of(row: Row, messages: list[Message], style: Style) -> Conversation:
    last = messages[-1] if messages else None
    if last and last.role == "assistant" and (text := _with_reasoning(row, last.content, style)) != last.content:
        if not last.reasoning:
            reasoning = text.partition("<think>\n")[2].partition("\n</think>")[0]
            messages = [*messages[:-1], replace(last, reasoning=reasoning, inline=text)]
        elif last.reasoning.strip() not in text:
            raise row.error("its last turn has other reasoning than its column. Set ignoreColumns: [reasoning].")
    return conversation_of(row, with_context(row, messages, style), style.reads_extras)


def read_chat(row: Row, style: Style) -> Conversation:
    column = next((columns[0] for columns in shapes_of("chat") if row.has(*columns)), "messages")
    return _chat_of(row, read_messages(row, row.value(column), column), style)


def _numbers(row: Row, column: str, count: int | None = None) -> list[int]:
    values = row.structured(row.value(column), column)
    if (
        not isinstance(values, list)
        or not all(isinstance(value, int) for value in values)
        or count not in (None, len(values))
    ):
        raise row.error(f"{column} must be a list of whole numbers, one for each token.")
    return values


def _tokenized(row: Row) -> Tokenized:
    """Labels are as transformers takes them: not shifted, and -100 where there is no loss."""
    tokens = _numbers(row, "input_ids")
    marks = {name: _numbers(row, name, len(tokens)) for name in _TOKEN_MARKS if row.get(name) is not None}
    labels, real = marks.pop("labels", tokens), marks.pop("attention_mask", [1] * len(tokens))
    if min(tokens, default=0) < 0 or any(
        label not in (token, IGNORED) for token, label in zip(tokens, labels, strict=True)
    ):
        raise row.error(
            "input_ids must not be negative, and each label must be its own token or -100. Do not shift them."
        )
    places = [place for place, is_real in enumerate(real) if is_real]
    trained = [labels[place] != IGNORED and all(mask[place] for mask in marks.values()) for place in places]
    return Tokenized([tokens[place] for place in places], trained)


def is_marked_bad(row: Row, row_format: RowFormat) -> bool:
    """Unpaired preference data labels each answer true or false. Only the true ones are examples to follow."""
    if not (names := row.columns.find(tuple(row.values), "label")):
        return False
    is_flag = row_format != "text" and str(row.values[names[0]]).strip().lower() in ("true", "false")
    is_the_answer = any(row.columns.theirs(ours).lower() == "label" for ours in ("completion", "output", "answers"))
    is_zero = row_format != "text" and re.fullmatch(r"0|0\.0+|-1|-1\.0+", str(row.values[names[0]]).strip())
    if is_zero and not is_the_answer:
        raise row.error(
            f"{names[0]} is {is_zero[0]}, which may mark a bad answer or be a class. For bad answers write false, and "
            f"they are dropped. To train on all rows, set ignoreColumns: [{names[0]}] on this source."
        )
    if row_format != "text" and re.fullmatch(r"1(\.0+)?", str(row.values[names[0]]).strip()):
        row.get("label")  # which marks a good answer
    return is_flag and not is_the_answer and row.text("label").strip().lower() == "false"


def _holds_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_a_chat(row: Row, style: Style) -> bool:
    """Of a row with a prompt and a completion. Only a template has a place for earlier turns and tools."""
    if isinstance(row.nested("prompt"), list) or _holds_messages(row.get("completion")) or style.as_chats:
        return True
    if row.images and style.has_template:
        return True
    extras = ("system", "history", "tools") if style.has_template and style.reads_extras else ()
    return any(str(row.get(column) or "").strip() not in ("", "[]") for column in extras)


def read_row(row: Row, row_format: RowFormat, style: Style) -> Completion | Conversation | Tokenized | None:
    """None for a row with nothing to learn from."""
    if row_format == "tokenized":
        return _tokenized(row)
    if row_format == "chat":
        return chat if (chat := read_chat(row, style)).messages else None
    if row_format == "prompt-completion" and _is_a_chat(row, style):
        prompt, completion = (
            read_messages(row, as_turns(row.nested(name), role), name)
            for name, role in (("prompt", "user"), ("completion", "assistant"))
        )
        pairs = _history(row) if style.reads_extras else []
        earlier = [Message(*each) for pair in pairs for each in zip(("user", "assistant"), pair, strict=True)]
        chat = _chat_of(row, as_context(earlier + prompt) + completion, style)
        return chat if chat.messages else None
    if row_format == "prompt-completion":
        row.refuse_python_text(row.get("completion"), "completion")
    prompt_text = prompt_of(row, row_format, style)
    if row_format == "text":
        return Completion("", text) if (text := row.text("text")).strip() else None
    if row_format == "squad":
        answer = f" {squad_answers(row)[0]}"
    else:
        answer = row.text("output" if row_format == "alpaca" else "completion")
    reasoned = _with_reasoning(row, answer, style)
    return Completion(prompt_text, reasoned) if answer.strip() else None
