"""A user's function, and the files that it is made of."""

import ast
import hashlib
from dataclasses import dataclass
from pathlib import Path

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.paths import StoragePath, describe_missing

_MOST_FILES, _MOST_BYTES = 200, 10 << 20


@dataclass(frozen=True)
class FunctionSource:
    field: str
    file: StoragePath
    name: str
    parts: tuple[str, ...]  # that file, and the modules beside it that it imports, by their paths from its folder
    digest: str

    @classmethod
    def find(cls, field: str, location: str, volumes: dict[str, str]) -> "FunctionSource":
        path, _, name = location.rpartition(":")
        file, field = locate(path, volumes), f"spec.{field}"
        if not file.exists():
            raise Failure(Reason.INVALID_SPEC, f"{field}: {describe_missing(file)}")
        texts, waiting = dict[str, bytes](), [file.name]
        while waiting:
            part = file.parent / (own := waiting.pop())
            if own in texts or not part.exists():
                continue
            if len(texts) == _MOST_FILES or part.size() > _MOST_BYTES:
                raise Failure(
                    Reason.INVALID_SPEC,
                    f"{field}: a function may have {_MOST_FILES} files of {_MOST_BYTES >> 20} MiB each. Put larger "
                    "libraries in the image.",
                )
            with part.open() as content:
                texts[own] = content.read()
            waiting += _imported_files(field, part, own, texts[own])
        # Line endings differ between checkouts, and change nothing.
        contents = [text.replace(b"\r\n", b"\n") for _, text in sorted(texts.items())]
        return cls(field, file, name, tuple(texts), hashlib.sha256(repr((name, contents)).encode()).hexdigest()[:16])

    def fetch(self) -> Path:
        own, *_ = ((self.file.parent / part).fetch() for part in self.parts)
        return own


def _imported_files(field: str, file: StoragePath, path: str, text: bytes) -> list[str]:
    """Where its imports would be, if they are the user's own."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError) as error:
        problem = f"line {error.lineno}: {error.msg}" if isinstance(error, SyntaxError) else "it is not Python"
        raise Failure(Reason.FUNCTION_FAILED, f"{field}: {file.location}, {problem}.") from error
    modules = [alias.name.split(".") for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        package = [
            *(path.split("/")[: -node.level] if node.level else []),
            *filter(None, (node.module or "").split(".")),
        ]
        modules += [[*package, alias.name] for alias in node.names]
    stems = {"/".join(parts[:count]) for parts in modules for count in range(1, len(parts) + 1)}
    return [stem + ending for stem in sorted(stems) for ending in (".py", "/__init__.py")]
