"""A model's or a tokenizer's files, from the hub or a folder."""

import contextlib
import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.storage.hub import hub_errors
from trainmaster_trainer.storage.layout import without_outputs
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.paths import StoragePath, describe_missing

_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
# Never read here, but an export needs them to be loaded, or passed on, as its source is.
FOR_SERVING = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py", "LICENSE*", "NOTICE*")
_SAMPLE_BYTES = 4 << 20


@dataclass(frozen=True)
class ModelFiles:
    field: str
    location: str
    volumes: dict[str, str]
    revision: str | None = None

    @property
    def _repository(self) -> str | None:
        parsed = Location.parse(self.location)
        return parsed.root if parsed.scheme == "hf" else None

    @property
    def public_name(self) -> str:
        """As from_pretrained takes it, where it can."""
        return self._repository or self._folder.url

    @property
    def _folder(self) -> StoragePath:
        folder = locate(self.location, self.volumes)
        if not folder.is_folder():
            problem = f"{self.location} is a file; name its folder." if folder.exists() else describe_missing(folder)
            raise Failure(Reason.MODEL_NOT_FOUND, f"{self.field}: {problem} A hub model is written hf://org/name.")
        return folder

    def pinned(self) -> "ModelFiles":
        """With the branch resolved to a commit, so that all nodes and attempts get the same files."""
        if not self._repository:
            return self
        with hub_errors(self.field, self._repository, Reason.MODEL_NOT_FOUND):
            for name in ("config.json", "adapter_config.json"):
                with contextlib.suppress(RemoteEntryNotFoundError):
                    path = hf_hub_download(self._repository, name, revision=self.revision)
                    break
            else:
                path = hf_hub_download(self._repository, "tokenizer_config.json", revision=self.revision)
        return replace(self, revision=Path(path).parent.name)

    def identity(self) -> str:
        """Changes when the contents do. Of weights, which can be hundreds of gigabytes, it reads only samples."""
        if self._repository:
            return f"{self.location}@{self.revision}"
        files = [file for file in self._folder.children() if file.name.endswith((*_SMALL_SUFFIXES, ".safetensors"))]
        digests = [(file.name, file.digest(_SAMPLE_BYTES)) for file in without_outputs(files, self._folder)]
        return hashlib.sha256(repr(digests).encode()).hexdigest()[:16]

    def fetch_description(self) -> Path:
        """A local folder with everything but the weights."""
        return self._fetch([f"*{suffix}" for suffix in _SMALL_SUFFIXES] + list(FOR_SERVING))

    def fetch_weights(self, single: str = _SINGLE) -> list[Path]:
        index = self.fetch_description() / _INDEX
        try:
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.exists() else [single]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Failure(Reason.UNSUPPORTED_MODEL, f"{self.field}: {_INDEX} is damaged. Copy it again.") from error
        folder = self._fetch(names)
        if missing := [name for name in names if not (folder / name).exists()]:
            raise Failure(
                Reason.MODEL_NOT_FOUND,
                f"{self.field}: {self.location} has no {missing[0]}. Only safetensors weights are read; "
                "transformers' save_pretrained writes them.",
            )
        return [folder / name for name in names]

    def _fetch(self, patterns: list[str]) -> Path:
        if not self._repository:
            return self._folder.fetch(patterns)
        with hub_errors(self.field, self._repository, Reason.MODEL_NOT_FOUND):
            return Path(
                snapshot_download(
                    self._repository, revision=self.revision, allow_patterns=patterns, ignore_patterns="*/*"
                )
            )
