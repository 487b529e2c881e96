"""Whether the tokens that examples begin with in common can be computed once, with exactly the same result."""

import re

from trainmaster.api.spec import Spec
from trainmaster.planning.shapes import Shape

_RANDOM_IN_TRAINING = re.compile(r"(?!summary|classifier).*(dropout|pdrop|layerdrop|drop_path|jitter)")


def obstacle_to_sharing(spec: Spec, shape: Shape | None, engine: str) -> str | None:
    """As far as the spec and the config tell. The trainer also tries it on the model."""
    if spec.training.share_prefixes is False:
        return "training.sharePrefixes is false"
    if engine != "fsdp2":
        return "only the fsdp2 engine shares them"
    if spec.kind.reads_documents:
        return "pre-training's sequences begin anywhere in their documents"
    if spec.training.packing is False:
        return "training.packing is false"
    if shape and shape.architecture.is_encoder:
        return "an encoder's tokens also see those that follow"
    if spec.kind.has_dropout and (name := _dropout(spec, shape)):
        return f"{name} is drawn for each example"
    return None


def _dropout(spec: Spec, shape: Shape | None) -> str | None:
    if spec.lora and spec.lora.dropout:
        return "lora.dropout"
    for key, value in shape.config.items() if shape else ():
        if _RANDOM_IN_TRAINING.match(key) and type(value) in (int, float) and value > 0:
            return f"the model's {key[:64]}"
    return "the model's dropout" if shape and shape.understood and shape.has_dropout else None


def keys_per_token(shape: Shape | None) -> int:
    """Each branch of a tree attends to its own copy of the keys before it. This bounds the copies in a micro-batch.

    Grouped keys are small beside a token's other activations, so they can be copied more often.
    """
    return 6 if shape and 2 * shape.kv_heads < shape.heads else 2
