"""A classifier's labels: how they are read, and which class each one is."""

import re
from typing import Any

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.rows import Row

MAX_LABELS = 10_000
_WHOLE = re.compile(r"([+-]?[0-9]{1,18})(\.0+)?")


def read_label(row: Row) -> str:
    """1, 1.0 and "1" are one label, since spreadsheets and pandas turn each into the others."""
    label = row.text("label").strip()
    if len(label) > 256:
        raise row.error("the label is longer than 256 characters. If that column is the text, map them in `columns`.")
    if (whole := _WHOLE.fullmatch(label)) and not re.match(r"0[0-9]", label):
        return str(int(whole[1]))
    return label


def choose_classes(origins: dict[str, str], config: Any) -> tuple[list[str], bool]:
    """The labels in the order of their classes, and whether a stored head is for them. `origins`: a row of each."""
    spellings: dict[str, str] = {}
    for label, origin in origins.items():
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise Failure(Reason.BAD_DATA, f"{origin}: label {label} is {other} in {origins[other]}. Spell it one way.")
    is_classifier = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
    stored = [str(config.id2label[number]) for number in range(config.num_labels)] if is_classifier else []
    if origins.keys() <= set(stored):
        return stored, True
    if not 2 <= len(origins) <= MAX_LABELS:
        raise Failure(
            Reason.BAD_DATA,
            f"spec.data.train: it has {len(origins)} different labels, and a classifier needs 2 to {MAX_LABELS:,}.",
        )
    labels = sorted(origins, key=float) if all(map(_WHOLE.fullmatch, origins)) else sorted(origins)
    return labels, labels == [str(number) for number in range(len(stored))]
