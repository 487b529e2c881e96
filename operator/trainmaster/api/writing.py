"""Writes manifests as people do: short sections on one line, with comments."""

import io
from collections.abc import Iterable

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import LiteralScalarString

from trainmaster.api.base import Json

_ONE_LINE = 90  # characters of a value that is still easier to read unfolded


def _lists_sections(value: object) -> bool:
    if isinstance(value, list):
        return any(isinstance(each, dict) for each in value)
    return isinstance(value, dict) and any(map(_lists_sections, value.values()))


def _styled(value: object) -> object:
    if isinstance(value, dict):
        styled: CommentedMap | CommentedSeq = CommentedMap({key: _styled(each) for key, each in value.items()})
    elif isinstance(value, list):
        styled = CommentedSeq(map(_styled, value))
    else:
        is_script = isinstance(value, str) and value.endswith("\n") and value.replace("\n", "").isprintable()
        return LiteralScalarString(str(value)) if is_script and len(str(value)) > _ONE_LINE else value
    if len(str(value)) <= _ONE_LINE and not _lists_sections(value):
        styled.fa.set_flow_style()
    return styled


def manifest_text(manifest: Json, comments: Iterable[str] = ()) -> str:
    """The comments come first. They may hold users' text: each of their lines stays a comment."""
    yaml, text = YAML(), io.StringIO()
    yaml.version, yaml.width = (1, 1), 4096  # kubectl reads YAML 1.1, where `no` and `on` need quotes
    yaml.indent(sequence=4, offset=2)
    yaml.dump(CommentedMap({key: _styled(value) for key, value in manifest.items()}), text)
    lines = (line for comment in comments for line in comment.splitlines())
    shown = ("".join(each if each.isprintable() else repr(each)[1:-1] for each in line) for line in lines)
    return "".join(f"# {line}".rstrip() + "\n" for line in shown) + text.getvalue().partition("---\n")[2]
