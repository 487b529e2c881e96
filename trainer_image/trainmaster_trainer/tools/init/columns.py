"""Tells from a sample of rows which task they are for, and which of their columns is which of ours."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.columns import USUAL_NAMES
from trainmaster_trainer.data.rows import Row, column_key
from trainmaster_trainer.tasks.labels import as_number, normalized, truth_of

# For each of our columns, its usual names, the likeliest first.
_NAMES = {ours: (ours, *names) for ours, names in USUAL_NAMES.items()} | {
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen", "preferred", "accepted", "good"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "dispreferred", "bad"),
    "anchor": ("anchor", "query", "question"),
    "positive": ("positive", "pos", "positive_passage", "passage", "document"),
    "negative": ("negative", "neg", "negative_passage", "hard_negative"),
    "text": ("text", "sentence", "sentence1", "premise", "review", "comment", "tweet", "content", "body", "message"),
    "textPair": ("textPair", "text_pair", "sentence2", "hypothesis"),
    "label": ("label", "labels", "class", "sentiment", "intent", "target", "emotion"),
}
_NAMES["prompt"] += ("user", "human", "request", "user_message")
_NAMES["completion"] += ("assistant", "reply", "assistant_message", "bot", "gpt")
_MAY_DESCRIBE = ("category", "topic", "tags", "rating", "stars", "score")  # a label, unless the text is a document
# Columns that say where a row is from.
_ID = re.compile(
    r"(.*_)?(\w?u?id|idx|index|url|date|time(stamp)?|source|split|author|licen[sc]e|lang(uage)?)|unnamed.*|"
)
_OURS_ANYWAY = {"preferred_output", "non_preferred_output", "labels", "text_pair", "conversations", "conversation"}
_MESSAGES = re.compile(r"""\s*\[\s*\{.*["'](role|from)["']\s*:""", re.DOTALL)
_MOST_CLASSES = 100
_DOCUMENT = 2000  # characters


@dataclass(frozen=True)
class Reading:
    task: str
    kind: str  # of row, in a few words
    columns: dict[str, str] = field(default_factory=dict)
    doubt: str | None = None  # what was guessed

    @property
    def is_rated(self) -> bool:
        return self.kind == "rated answers"


class _Sample:
    """Hands out each column once."""

    def __init__(self, rows: Sequence[Row], stated: dict[str, str]) -> None:
        self._rows, self.mapping = rows, dict(stated)
        names = dict.fromkeys(name for row in rows for name, value in row.values.items() if value not in (None, ""))
        self.names = list(names)
        self._free = {column_key(name): name for name in names}
        self._taken = {ours: self._free.pop(column_key(theirs), theirs) for ours, theirs in stated.items()}

    def values(self, name: str) -> list[object]:
        return [value for row in self._rows if (value := row.values.get(name)) not in (None, "")]

    def find(self, ours: str, names: Sequence[str] = ()) -> str | None:
        usual = (self._free.get(column_key(name)) for name in names or _NAMES.get(ours, (ours,)))
        return self._taken.get(ours) or next(filter(None, usual), None)

    def has(self, *ours: str) -> bool:
        return all(self.find(each, (each,)) for each in ours)

    def take(self, ours: str, theirs: str | None = None) -> str | None:
        if theirs := theirs or self.find(ours):
            self._taken[ours] = self._free.pop(key := column_key(theirs), theirs)
            if key != column_key(ours) and key not in _OURS_ANYWAY:
                self.mapping[ours] = theirs
        return theirs

    def length(self, name: str) -> float:
        return statistics.median([len(each) if isinstance(each, str) else 0 for each in self.values(name)] or [0])

    def is_classes(self, name: str) -> bool:
        values = [str(each) for value in self.values(name) for each in (value if isinstance(value, list) else [value])]
        return 1 < len(set(values)) <= min(_MOST_CLASSES, len(values) // 2) and max(map(len, values)) <= 60

    def is_numbers(self, name: str) -> bool:
        return all(as_number(str(each)) is not None for each in self.values(name))

    def is_ratings(self, name: str) -> bool:
        return {truth_of(normalized(str(each))) for each in self.values(name)} == {True, False}

    def is_chat(self, name: str) -> bool:
        return any(_MESSAGES.match(str(each)[:2000]) for each in self.values(name)[:5])

    def others(self) -> list[str]:
        return [name for key, name in self._free.items() if not _ID.fullmatch(key)]

    def texts(self) -> list[str]:
        """The free columns that hold prose, in their order."""
        return [
            name for name in self.others() if self.length(name) and not (self.is_classes(name) or self.is_numbers(name))
        ]


def _pairs(sample: _Sample) -> Reading | None:
    if not (sample.find("chosen") and sample.find("rejected")):
        return None
    is_openais = column_key(sample.take("chosen") or "") == "preferred_output"
    sample.take("rejected")
    if not (is_openais or any(map(sample.has, ("instruction", "messages", "conversations")))):
        sample.take("prompt")
        sample.take("system")
    return Reading("preference", "pairs of a chosen and a rejected answer", sample.mapping)


def _answers(sample: _Sample) -> Reading | None:
    asked, answered = sample.find("prompt"), sample.find("completion")
    chats = (name for name in sample.others() if sample.is_chat(name) and not (asked and answered))
    if sample.has("context", "question", "answers"):
        kind = "questions about a context"
    elif chat := sample.find("messages", ("messages", "conversations", "conversation")) or next(chats, None):
        kind = "chats"
        sample.take("messages", chat)
    elif sample.has("input_ids"):
        return Reading("sft", "token ids")
    elif sample.has("instruction") and answered and not sample.has("prompt"):
        kind = "instructions with their answers"
        sample.take("instruction", sample.find("instruction"))
        sample.take("input", sample.find("input"))
        sample.take("output", sample.find("output", _NAMES["completion"]))
    elif asked and answered and not (column_key(answered) == "target" and sample.is_classes(answered)):
        kind = "prompts with their answers"
        sample.take("prompt")
        sample.take("completion")
    else:
        return None
    for ours in ("system", "context", "reasoning"):
        sample.take(ours)
    is_rated = (label := sample.find("label", ("label",))) and sample.is_ratings(label)
    return Reading("preference", "rated answers", sample.mapping) if is_rated else Reading("sft", kind, sample.mapping)


def _retrieval(sample: _Sample) -> Reading | None:
    if not (sample.find("anchor") and sample.find("positive")) or sample.find("label"):
        return None
    for ours in ("anchor", "positive", "negative"):
        sample.take(ours)
    return Reading("embed", "queries with their texts", sample.mapping)


def _labels(sample: _Sample) -> Reading | None:
    text = sample.find("text") or max(sample.texts(), key=sample.length, default=None)
    if not text:
        return None
    if label := sample.find("label"):
        doubt = None
        if sample.length(label) > 60 or (column_key(label) == "target" and label in sample.texts()):
            return None
    elif sample.length(text) < _DOCUMENT and len(sample.texts()) <= 1 + bool(sample.find("textPair")):
        classes = [name for name in sample.others() if name != text and sample.is_classes(name)]
        label = sample.find("label", _MAY_DESCRIBE) or (classes[0] if len(classes) == 1 else None)
        doubt = f"{label} is taken for the label to predict. If it only describes the text, add --task pretrain."
    if not label:
        return None
    sample.take("text", text)
    sample.take("label", label)
    sample.take("textPair", sample.find("textPair") or next(iter(sample.texts()), None))
    return Reading("classify", "texts with labels", sample.mapping, doubt)


def _documents(sample: _Sample, is_asked_for: bool = False) -> Reading | None:
    texts = sample.texts()
    text = sample.find("text") or (max(texts, key=sample.length) if texts and is_asked_for else None)
    text = text or (texts[0] if len(texts) == 1 and not (sample.find("prompt") or sample.find("completion")) else None)
    others = [name for name in texts if name != text and column_key(name) != "title"]
    if not text or (others and not is_asked_for):
        return None
    sample.take("text", text)
    return Reading("pretrain", "plain text", sample.mapping)


def _two_texts(sample: _Sample) -> Reading | None:
    asked, answered = sample.find("prompt", (*_NAMES["prompt"], "src")), sample.find("completion")
    if answered and column_key(answered) == "target":  # as in translation
        asked = asked or sample.find("prompt", ("source",))
    texts = [name for name in sample.texts() if name not in (asked, answered)]
    if len(texts) + bool(asked) + bool(answered) != 2:
        return None
    asked, answered = sample.take("prompt", asked or texts.pop(0)), sample.take("completion", answered or texts.pop(0))
    doubt = f"{asked} is taken for the prompt and {answered} for its answer. If that is wrong, change `columns`."
    return Reading("sft", "prompts with their answers", sample.mapping, doubt)


_READERS = {
    "preference": (_pairs, _answers),
    "reward": (_pairs,),
    "sft": (_answers, _two_texts),
    "embed": (_retrieval,),
    "classify": (_labels,),
    "pretrain": (lambda sample: _documents(sample, is_asked_for=True),),
    None: (_pairs, _answers, _retrieval, _labels, _documents, _two_texts),
}


def read_sample(rows: Sequence[Row], stated: dict[str, str], task: str | None) -> Reading:
    for reader in _READERS[task]:
        if found := reader(_Sample(rows, stated)):
            if task == "sft" and found.is_rated:  # which leaves the bad ones out
                return Reading("sft", "answers", found.columns)
            if task is None or found.task == task or task == "reward":
                return Reading(task or found.task, found.kind, found.columns, found.doubt)
    sample = _Sample(rows, stated)
    first, *rest = [*sample.texts(), "NAME", "NAME"]
    example = {
        "classify": f"--column text={first} --column label=NAME",
        "embed": f"--column anchor={first} --column positive={rest[0]}",
        **dict.fromkeys(("preference", "reward"), "--column chosen=NAME --column rejected=NAME"),
    }.get(task or "", f"--column prompt={first} --column completion={rest[0]}")
    raise Failure(
        Reason.BAD_DATA,
        f"{rows[0].origin}: what to learn cannot be told from the columns {', '.join(sample.names)[:400]}. Say which "
        f"is which, as in {example[:300]}.{rows[0].header_advice}",
    )
