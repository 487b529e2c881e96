import random


def random_sequences(rolls, count, vocabulary=401):
    """Nested prefixes, sequences that are the start of another, duplicates, and unrelated ones."""
    sequences = [rolls.choices(range(1, vocabulary), k=20)]
    while len(sequences) < count:
        parent = rolls.choice(sequences)
        start = rolls.choice(
            [parent, parent[: rolls.randint(2, len(parent))], parent[: rolls.randint(2, len(parent))], parent[-2:]]
        )
        sequences.append((start + rolls.choices(range(1, vocabulary), k=rolls.choice([0, 1, 7, 20])))[:60])
    return sequences


def tree_rows(count, seed=0):
    """Tokenized rows with targets anywhere, also inside the parts that they share."""
    rolls = random.Random(seed)
    return [
        {"input_ids": tokens, "labels": [rolls.choice([token, -100]) for token in tokens[:-1]] + tokens[-1:]}
        for tokens in random_sequences(rolls, count)
    ]
