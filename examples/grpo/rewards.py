def quotes_the_passage(completions: list[str], context: list[str], **_: object) -> list[float]:
    """1 for an answer that stands in its passage word for word. `context` is a column of the rows."""
    answers = (text.strip().rstrip(".") for text in completions)
    return [float(bool(answer) and answer in passage) for answer, passage in zip(answers, context, strict=True)]
