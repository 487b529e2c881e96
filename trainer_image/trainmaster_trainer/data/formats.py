"""The shapes that a fine-tuning row can have."""

import re
from dataclasses import dataclass

from trainmaster.api.inputs import RowFormat
from trainmaster_trainer.data.chats.conversations import (
    Conversation,
    as_context,
    as_turns,
    conversation_of,
    read_messages,
)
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
_OTHER_MEANINGS = {
    "chosen": "For pairs of answers, set task: preference",
    "label": "To predict it, set task: classify; to write it, map it in columns",
    "system": "Only chats and alpaca rows have a place for it",
    "history": "Only alpaca rows have a place for it; a chat has its earlier turns in messages",
    "reasoning": "Put it in the answer, or in a chat's turn as reasoning_content",
}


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
    expected = "; ".join(f"{name} needs {', '.join(columns)}" for name, columns in SHAPES)
    raise row.error(f"its columns ({', '.join(row.values)[:400]}) fit no format: {expected}. Map others in `columns`.")


def squad_answers(row: Row) -> tuple[str, ...]:
    """The first is trained on, and any counts as right."""
    answers = row.value("answers")
    if isinstance(answers, str) and re.match(r"""\s*(\{\s*["'](text|answer_start)["']|\[\s*[{"'\]])""", answers):
        answers = row.structured(answers, "answers")  # a table's cell
    if isinstance(answers, dict):  # the hub's layout: lists side by side
        answers = answers.get("text", answers)
    first, *others = (
        each.get("text", each) if isinstance(each, dict) else each
        for each in (answers or [""] if isinstance(answers, list) else [answers])
    )
    return tuple(
        dict.fromkeys([row.as_text(first, "answers"), *(each for each in others[:100] if isinstance(each, str))])
    )


def _history(row: Row) -> list[tuple[str, ...]]:
    history = row.structured(row.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise row.error("history must be a list of pairs: an instruction and its response.")
    return [tuple(row.as_text(text, "history") for text in pair) for pair in history]


def prompt_of(row: Row, row_format: RowFormat) -> str:
    if row_format == "squad":
        return f"Context: {row.text('context')} Question: {row.text('question')} Answer:"
    if row_format == "alpaca":
        # Stanford Alpaca's wording, which models and tools that name this format expect.
        given = row.as_text(row.get("input"), "input")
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
    return "" if row_format == "text" else row.text("prompt")


def read_chat(row: Row) -> Conversation:
    column = next((columns[0] for columns in shapes_of("chat") if row.has(*columns)), "messages")
    return conversation_of(row, read_messages(row, row.value(column), column))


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
    return is_flag and not is_the_answer and row.text("label").strip().lower() == "false"


def note_other_meanings(row: Row) -> None:
    """Of columns that fine-tuning has not read, and that suggest the rows are meant for something else."""
    for column, advice in _OTHER_MEANINGS.items():
        names = row.columns.find(tuple(row.values), column)
        if names and names[0] not in row.columns.used and row.values[names[0]] not in (None, "", [], "[]"):
            row.note(f"the column {column} is not used. {advice}")


def _holds_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def read_row(row: Row, row_format: RowFormat) -> Completion | Conversation | Tokenized | None:
    """None for a row with nothing to learn from."""
    if row_format == "tokenized":
        return _tokenized(row)
    if row_format == "chat":
        return chat if (chat := read_chat(row)).messages else None
    if row_format == "prompt-completion" and (
        isinstance(row.nested("prompt"), list) or _holds_messages(row.get("completion"))
    ):
        sides = (
            read_messages(row, as_turns(row.nested(name), role), name)
            for name, role in (("prompt", "user"), ("completion", "assistant"))
        )
        chat = conversation_of(row, as_context(next(sides)) + next(sides))
        return chat if chat.messages else None
    if row_format == "prompt-completion":
        row.refuse_python_text(row.get("completion"), "completion")
    prompt = prompt_of(row, row_format)
    if row_format == "squad":
        answer = f" {squad_answers(row)[0]}"
    else:
        answer = row.text({"alpaca": "output", "text": "text"}.get(row_format, "completion"))
    return Completion(prompt, answer) if answer.strip() else None
