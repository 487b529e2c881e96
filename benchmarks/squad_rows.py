"""Other kinds of rows, made from SQuAD's."""

import random

from trainmaster.api.base import Json


def squad_prompt(row: Json) -> str:
    return f"Context: {row['context']} Question: {row['question']} Answer:"


def squad_pairs(rows: list[Json]) -> list[Json]:
    """The right answer against a span of as many words from elsewhere in the passage."""
    rolls, pairs = random.Random(0), []
    for row in rows:
        answer, words = row["answers"]["text"][0], row["context"].split()
        size = len(answer.split())
        spans = (" ".join(words[start : start + size]).strip(".,;:") for start in range(len(words) - size + 1))
        if wrong := [span for span in spans if span and not set(span.split()) & set(answer.split())]:
            pairs.append({"prompt": squad_prompt(row), "chosen": f" {answer}", "rejected": f" {rolls.choice(wrong)}"})
    return pairs
