"""The arithmetic that a model needs, which leaves out whatever is recomputed."""

from trainmaster.planning.shapes import Shape


def training_flops(shape: Shape, frozen: bool, tokens: int, targets: float, squared_lengths: int) -> float:
    """Forward and backward. The head counts only where there is a target, and attention only within an example."""
    per_weight = 4 if frozen else 6
    matrices = per_weight * (shape.layers * shape.active_matrices * tokens + shape.embedding * targets)
    return matrices + (12 if shape.architecture.is_encoder else 6) * shape.layers * shape.query_width * squared_lengths
