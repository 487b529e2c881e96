"""Seeds that depend on a position in the run only, never on a rank or a restart."""

import hashlib

import numpy as np


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def random_state(*parts: object) -> np.random.RandomState:
    """NumPy's legacy generator, the one whose output it promises never to change."""
    return np.random.RandomState(divmod(derive_seed(*parts), 1 << 32))
