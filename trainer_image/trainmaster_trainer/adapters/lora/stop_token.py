"""Refuses LoRA on chats where the frozen head could never learn to end a turn. It reads a few rows of the weights."""

import json
import struct

import torch
import torch.nn.functional as F

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.chats.tokenizer import ChatTokenizer
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.weights import tied_groups

# Tokens that were never seen all got the same gradients, so their rows are near copies of each other, or near zero.
# SmolLM2-135M's end-of-turn token has a twin at 0.9999; after instruction tuning, at 0.991.
_TWIN_SIMILARITY = 0.999
_ROWS = 256
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_MOST_HEADER_BYTES = 100 << 20  # safetensors' own limit


def _stored_rows(files: ModelFiles, ending: str, spans: list[range]) -> list[torch.Tensor] | None:
    """None if no matrix has this name. A damaged file is left for loading to name."""
    if not (file := files.file_holding(lambda name: f".{name}".endswith(ending))):
        return None
    try:
        (size,) = struct.unpack("<Q", files.read_range(file, 0, 8))
        header = json.loads(files.read_range(file, 8, min(size, _MOST_HEADER_BYTES)))
        entry = next(entry for name, entry in header.items() if f".{name}".endswith(ending))
        dtype, (count, width), start = _DTYPES[entry["dtype"]], entry["shape"], 8 + size + entry["data_offsets"][0]
        step = width * dtype.itemsize
        parts = (
            files.read_range(file, start + each.start * step, len(range(count)[each.start : each.stop]) * step)
            for each in spans
        )
        return [torch.frombuffer(bytearray(part), dtype=dtype).view(-1, width).float() for part in parts]
    except (struct.error, ValueError, LookupError, StopIteration, RuntimeError):
        return None


def check_stop_token(model: ModelDescription, files: ModelFiles) -> None:
    if (stop := next(iter(ChatTokenizer(model).stop_tokens()), None)) is None:
        return
    skeleton, near = model.skeleton(), range(max(0, stop - _ROWS), stop + _ROWS)
    groups = {id(skeleton.get_parameter(names[0])): names for names in tied_groups(skeleton)}
    head, table = (
        groups[id(each.weight)] for each in (skeleton.get_output_embeddings(), skeleton.get_input_embeddings())
    )
    modules = list(dict.fromkeys(name.split(".")[-2] for name in (*table, *head)))
    # A head that is tied to the embeddings is stored under their name.
    stored = (_stored_rows(files, f".{name.split('.')[-2]}.weight", [range(_ROWS), near]) for name in reversed(head))
    if (found := next(filter(None, stored), None)) is None or stop - near.start >= len(found[1]):
        return
    usual, rows = found
    row, added = rows[stop - near.start], model.tokenizer.added_tokens_decoder
    others = rows[[token - near.start for token in near[: len(rows)] if token in added and token != stop]]
    if (
        row.norm() < 0.01 * usual.norm(dim=1).median()
        or F.cosine_similarity(row[None], others).gt(_TWIN_SIMILARITY).any()
    ):
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.lora: the chat token {model.tokenizer.decode(stop)} is untrained in this model, and LoRA leaves "
            f"the head frozen, so it would never learn to end its turn. Set lora.alsoTrain: [{', '.join(modules)}], "
            "or start from an instruction-tuned model.",
        )
