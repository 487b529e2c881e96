def is_brief(completions: list[str], **_: object) -> list[float]:
    """1 for an answer of one to three words."""
    return [float(1 <= len(text.split()) <= 3) for text in completions]
