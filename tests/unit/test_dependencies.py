import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest

from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
# Libraries that come with one that is declared. torch's CUDA builds each bring their own Triton.
BROUGHT_ALONG = {"botocore", "pydantic_core", "triton", "urllib3"}


def names(requirements):
    return {re.sub(r"[._]", "-", re.match(r"[\w.-]+", each)[0].lower()) for each in requirements}


def test_whatever_is_imported_is_declared():
    declared = names([*PROJECT["dependencies"], *(each for extra in EXTRAS.values() for each in extra)])
    sources = [*ROOT.glob("operator/**/*.py"), *ROOT.glob("trainer_image/**/*.py")]
    nodes = [node for file in sources for node in ast.walk(ast.parse(file.read_text()))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    outside = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - BROUGHT_ALONG
    providers = packages_distributions()
    undeclared = {module for module in outside if not names(providers.get(module, [module])) & declared}
    assert undeclared <= {"trainmaster_trainer"}


def test_the_lock_holds_all_that_the_images_install():
    locked = names(line for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line[:60])
    wanted = [
        *PROJECT["dependencies"],
        *(each for name in ("client", "operator", "trainer", "megatron") for each in EXTRAS[name]),
    ]
    assert names(wanted) - locked == {"trainmaster"}


@pytest.mark.parametrize("file", ["Dockerfile", "trainer_image/Dockerfile"])
def test_both_images_are_built_from_the_lock(file):
    assert re.search(r"--constraint \S*constraints.txt", (ROOT / file).read_text())
