"""Reads and writes YAML the way kubectl does, within limits."""

import io
import re
import warnings
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import Composer, ComposerError
from ruamel.yaml.constructor import ConstructorError, DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode

from trainmaster.api.base import Json

MAX_DEPTH = 64
MAX_VALUES = 50_000  # parsing takes up to a second for 10,000
_MAX_CHARACTERS = 4_000_000
_MAX_DIGITS = 1000


class InvalidManifest(Exception):
    """Its text has one `path: problem` line per fault."""


class _Composer(Composer):
    """Counts what the text would expand to, with each alias and merge key written out, before anything is built."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self._values = self._characters = self._depth = 0
        self._sizes: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.parser.peek_event(), (self._values, self._characters)

        def refuse(problem: str) -> ComposerError:
            return ComposerError(problem=problem, problem_mark=event.start_mark)

        if self._depth > MAX_DEPTH:
            raise refuse(f"nested more than {MAX_DEPTH} deep")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        own = (1, len(node.value) if isinstance(node, ScalarNode) else 0)
        if type(event).__name__ == "AliasEvent":
            if id(node) not in self._sizes:
                raise refuse("it contains itself; check its YAML aliases")
            own = self._sizes[id(node)]
        elif isinstance(parent, MappingNode) and index is None and not isinstance(node, ScalarNode):
            raise refuse("a key must be plain text; put quotes around {{ and [")
        self._values, self._characters = self._values + own[0], self._characters + own[1]
        if event.anchor:
            self._sizes.setdefault(id(node), (self._values - before[0], self._characters - before[1]))
        if self._values > MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise refuse(f"over {MAX_VALUES:,} values or {_MAX_CHARACTERS:,} characters, with its aliases written out")
        return node


class _Constructor(SafeConstructor):
    """Leaves dates as text, and gives the line of a value that cannot be built."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            if node.tag.endswith((":int", ":float")) and len(node.value) > _MAX_DIGITS:
                raise ValueError("too long")
            return super().construct_object(node, deep=True)
        except YAMLError:
            raise
        except Exception as error:  # each kind of value raises what it likes
            problem = f"not a valid {node.tag.rpartition(':')[2][:40]}. If it is text, put quotes around it"
            raise ConstructorError(problem=problem, problem_mark=node.start_mark) from error


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)
    yaml.Composer, yaml.Constructor = _Composer, _Constructor
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.width = 1_000_000
    return yaml


def dump_documents(documents: Iterable[Json]) -> str:
    text = io.StringIO()
    for document in documents:
        _yaml().dump(document, text)
    return re.sub(r"(?m)^%YAML 1\.1\n", "", text.getvalue())


def load_documents(text: str | bytes, origin: str) -> list[Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of what kubectl takes without a word, such as 1e4
            return list(_yaml().load_all(text))
    except MarkedYAMLError as error:
        # Neither the offending line nor a duplicate's values are quoted: they may be secrets.
        problem = error.problem.split(" with value")[0] if isinstance(error, DuplicateKeyError) else error.problem
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InvalidManifest(f"{origin}{line}: {str(problem or error.context)[:300]}") from error
    except (YAMLError, ValueError, OverflowError, AssertionError) as error:  # the last three: escapes and directives
        raise InvalidManifest(f"{origin}: not YAML in UTF-8 ({type(error).__name__})") from error
