"""A model's or a tokenizer's files, from the hub or a folder."""

import contextlib
import hashlib
import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import (
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
    snapshot_download,
)
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import build_hf_headers

from trainmaster.api.locations import Location
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.storage.digests import Digests
from trainmaster_trainer.storage.hub import hub_errors
from trainmaster_trainer.storage.layout import without_outputs
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.model_cache import CachedFiles, cache_root
from trainmaster_trainer.storage.paths import StoragePath, describe_missing

_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
# Never read here, but an export needs them to be loaded, or passed on, as its source is.
FOR_SERVING = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py", "LICENSE*", "NOTICE*")
_DESCRIPTION = [*(f"*{suffix}" for suffix in _SMALL_SUFFIXES), *FOR_SERVING]
_FETCHING_WEIGHTS = threading.Lock()  # one thread fetches them ahead of the one that loads them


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
                    return replace(self, revision=self._commit_of(self._repository, name))
            return replace(self, revision=self._commit_of(self._repository, "tokenizer_config.json"))

    def _commit_of(self, repository: str, name: str) -> str | None:
        """The hub is always asked, with the job's own token, so a model cache opens no gated model to anyone."""
        if cache_root():
            return get_hf_file_metadata(hf_hub_url(repository, name, revision=self.revision)).commit_hash
        return Path(hf_hub_download(repository, name, revision=self.revision)).parent.name

    def identity(self, digests: Digests) -> str:
        """Changes when the contents do."""
        if self._repository:
            return f"{self.location}@{self.revision}"
        files = [file for file in self._folder.children() if file.name.endswith((*_SMALL_SUFFIXES, ".safetensors"))]
        files = without_outputs(files, self._folder)
        named = list(zip((file.name for file in files), digests.of(files, are_weights=True), strict=True))
        return hashlib.sha256(repr(named).encode()).hexdigest()[:16]

    def fetch_description(self) -> Path:
        """A local folder with everything but the weights."""
        return self._fetch(_DESCRIPTION)

    def fetch_weights(self, single: str = _SINGLE) -> list[Path]:
        names = self._weight_names(single)
        with _FETCHING_WEIGHTS:
            folder = self._fetch(names)
        for name in (name for name in names if not (folder / name).exists()):
            raise self._lacks(name)
        return [folder / name for name in names]

    def check_weights(self) -> None:
        """That they are there and may be read, without fetching them."""
        for name in self._weight_names(_SINGLE):
            if not self._repository:
                if not (self._folder / name).exists():
                    raise self._lacks(name)
                continue
            with hub_errors(self.field, self._repository, Reason.MODEL_NOT_FOUND):
                try:
                    get_hf_file_metadata(hf_hub_url(self._repository, name, revision=self.revision))
                except RemoteEntryNotFoundError as error:
                    raise self._lacks(name) from error

    def file_holding(self, is_wanted: Callable[[str], object]) -> str | None:
        """The file of weights with the first tensor whose name is wanted, or the only one."""
        if (names := self._weight_names(_SINGLE)) == [_SINGLE]:
            return names[0]
        files = json.loads((self.fetch_description() / _INDEX).read_bytes())["weight_map"]
        return next((file for name, file in files.items() if is_wanted(name)), None)

    def read_range(self, name: str, start: int, count: int) -> bytes:
        """Of a file of weights, without fetching the rest."""
        if not self._repository:
            return self._folder.fs.cat_file((self._folder / name).path, start, start + count)
        with hub_errors(self.field, self._repository, Reason.MODEL_NOT_FOUND):
            url = hf_hub_url(self._repository, name, revision=self.revision)
            headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
            hf_raise_for_status(answer := get_session().get(url, headers=headers, follow_redirects=True))
        return answer.content if answer.status_code == 206 else answer.content[start : start + count]

    def read_nested(self, name: str) -> bytes:
        """A small file in one of its subfolders, which no other fetch takes."""
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            raise Failure(Reason.UNSUPPORTED_MODEL, f"{self.field}: {name[:200]} lies outside its folder. Mend it.")
        if self._repository:
            with hub_errors(self.field, self._repository, Reason.MODEL_NOT_FOUND):
                return Path(hf_hub_download(self._repository, name, revision=self.revision)).read_bytes()
        if not (file := self._folder / name).exists():
            raise Failure(
                Reason.MODEL_NOT_FOUND, f"{self.field}: {self.location} has no {name}. Copy its subfolders too."
            )
        return file.fetch().read_bytes()

    def download_bytes(self) -> int:
        """How much of a pod's disk fetch_weights would fill."""
        names = self._weight_names(_SINGLE)
        if not self._repository:
            return 0 if self._folder.is_local else sum((self._folder / name).size() for name in names)
        if (files := self._cached(names)) and files.is_whole():
            return 0
        with hub_errors(self.field, self._repository, Reason.MODEL_NOT_FOUND):
            urls = [hf_hub_url(self._repository, name, revision=self.revision) for name in names]
            return sum(get_hf_file_metadata(url).size or 0 for url in urls)

    def fill_cache(self) -> None:
        for patterns in (_DESCRIPTION, self._weight_names(_SINGLE)):
            if (files := self._cached(patterns)) and not files.is_whole():
                with hub_errors(self.field, files.repository, Reason.MODEL_NOT_FOUND):
                    files.fill()

    def _cached(self, patterns: list[str]) -> CachedFiles | None:
        root = cache_root()
        return (
            CachedFiles(root, self._repository, self.revision, patterns)
            if root and self._repository and self.revision
            else None
        )

    def _lacks(self, name: str) -> Failure:
        return Failure(
            Reason.MODEL_NOT_FOUND,
            f"{self.field}: {self.location} has no {name}. Only safetensors weights are read; "
            "transformers' save_pretrained writes them.",
        )

    def _weight_names(self, single: str) -> list[str]:
        index = self.fetch_description() / _INDEX
        try:
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.exists() else [single]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise Failure(Reason.UNSUPPORTED_MODEL, f"{self.field}: {_INDEX} is damaged. Copy it again.") from error

    def _fetch(self, patterns: list[str]) -> Path:
        if not self._repository:
            return self._folder.fetch(patterns)
        if (files := self._cached(patterns)) and files.is_whole():
            return files.folder.fetch()
        with hub_errors(self.field, self._repository, Reason.MODEL_NOT_FOUND):
            return Path(
                snapshot_download(
                    self._repository, revision=self.revision, allow_patterns=patterns, ignore_patterns="*/*"
                )
            )
