"""How an embedding model makes one vector of a text, and the files in which sentence-transformers says so."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.models.files import ModelFiles

# In the order in which several are joined, each with its key in the format that all releases of that library read.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_SETTINGS, _OF_THE_TEXT = "config_sentence_transformers.json", "sentence_bert_config.json"
Span = tuple[np.ndarray, int]  # the places of a text's tokens, and the number of the first that is pooled


def _weights(mode: str, length: int, first: int) -> tuple[slice, np.ndarray]:
    if mode in ("cls", "lasttoken"):
        return slice(first, first + 1) if mode == "cls" else slice(-1, None), np.ones(1)
    weights = np.arange(first + 1, length + 1) if mode == "weightedmean" else np.ones(length - first)
    return slice(first, None), weights / weights.sum() ** {"max": 0, "mean_sqrt_len_tokens": 0.5}.get(mode, 1)


def _pooled(mode: str, hidden: torch.Tensor, spans: Sequence[Span]) -> torch.Tensor:
    parts = [_weights(mode, len(path), first) for path, first in spans]
    places, weights, lengths = (
        torch.from_numpy(np.concatenate(each)).to(hidden.device, non_blocking=True)
        for each in (
            [path[own] for (path, _), (own, _) in zip(spans, parts, strict=True)],
            [weights.astype(np.float32) for _, weights in parts],
            [[len(weights)] for _, weights in parts],
        )
    )
    # Unlike index_add, it adds in a fixed order on a GPU.
    return torch.segment_reduce(
        hidden[places] * weights[:, None], "max" if mode == "max" else "sum", lengths=lengths, unsafe=True
    )


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    normalizes: bool = True
    includes_prompt: bool = True
    settings: Json = field(default_factory=dict)  # its prompts and its measure of similarity
    text_settings: Json = field(default_factory=dict)
    is_the_sources: bool = False

    def __call__(self, hidden: torch.Tensor, spans: Sequence[Span]) -> torch.Tensor:
        if not spans:
            return hidden[:0].float().repeat(1, len(self.modes))
        joined = torch.cat([_pooled(mode, hidden, spans) for mode in self.modes], dim=1)
        return F.normalize(joined) if self.normalizes else joined

    @property
    def by_cosine(self) -> bool:
        """Otherwise by the dot product. Between unit vectors, every measure gives the same order."""
        return self.normalizes or self.settings.get("similarity_fn_name") != "dot"

    @property
    def most_tokens(self) -> int | None:
        return self.text_settings.get("max_seq_length")

    def prompt(self, is_query: bool) -> str:
        prompts, names = (
            self.settings.get("prompts") or {},
            ["query"] if is_query else ["document", "passage", "corpus"],
        )
        has_roles = any(prompts.get(name) for name in ("query", "document", "passage", "corpus"))
        return next(
            filter(None, map(prompts.get, names if has_roles else [self.settings.get("default_prompt_name", "")])), ""
        )

    @classmethod
    def read(cls, files: ModelFiles) -> "Pooling | None":
        try:
            folder = files.fetch_description()
            return cls._read(files, folder) if (folder / "modules.json").exists() else None
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            problem = f"its files for sentence-transformers are damaged ({str(error)[:200]}). Copy it again."
            raise Failure(Reason.UNSUPPORTED_MODEL, f"{files.field}: {problem}") from error

    @classmethod
    def _read(cls, files: ModelFiles, folder: Path) -> "Pooling":
        def content(name: str) -> Any:
            return json.loads(file.read_bytes()) if (file := folder / name).exists() else {}

        def refusal(problem: str) -> Failure:
            return Failure(Reason.UNSUPPORTED_MODEL, f"{files.field}: {problem}. Use another model.")

        modules, settings = content("modules.json"), content(_SETTINGS)
        kinds = [each["type"].rpartition(".")[2] for each in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or modules[0]["path"]:
            raise refusal(
                f"its modules are {', '.join(kinds)[:200]}, and only a Transformer, Pooling and Normalize are trained"
            )
        if len(kinds) == 2 and (measure := settings.get("similarity_fn_name")) not in (None, "cosine", "dot"):
            raise refusal(
                f"it compares texts by {str(measure)[:50]}, and only the cosine and the dot product are trained"
            )
        own = json.loads(files.read_nested(f"{modules[1]['path']}/config.json"))
        stated = own.get("pooling_mode") or [mode for mode, key in _MODES.items() if own.get(key)] or "mean"
        modes = (stated,) if isinstance(stated, str) else tuple(stated)
        if not set(modes) <= _MODES.keys():
            raise refusal(f"its pooling, {str(stated)[:100]}, is not known")
        return cls(modes, len(kinds) == 3, own.get("include_prompt", True), settings, content(_OF_THE_TEXT), True)

    def write(self, folder: Path, width: int, most_tokens: int) -> None:
        kinds = ["Transformer", "Pooling", *["Normalize"] * self.normalizes]
        modules = [
            {
                "idx": number,
                "name": str(number),
                "path": f"{number}_{kind}" * bool(number),
                "type": f"sentence_transformers.models.{kind}",
            }
            for number, kind in enumerate(kinds)
        ]
        own: Json = {key: mode in self.modes for mode, key in _MODES.items()}
        own = (
            own if list(self.modes) == [mode for mode in _MODES if mode in self.modes] else {"pooling_mode": self.modes}
        )
        own |= {"word_embedding_dimension": width} | ({} if self.includes_prompt else {"include_prompt": False})
        (folder / "1_Pooling").mkdir(exist_ok=True)
        for name, content in (
            ("modules.json", modules),
            ("1_Pooling/config.json", own),
            (_SETTINGS, self.settings or {"prompts": {}, "similarity_fn_name": "cosine"}),
            (_OF_THE_TEXT, self.text_settings | {"max_seq_length": most_tokens}),
        ):
            (folder / name).write_text(json.dumps(content, indent=2) + "\n")
