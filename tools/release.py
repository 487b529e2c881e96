"""Checks that a tag names this checkout's version, and packages the chart for a registry.

python -m tools.release TAG REGISTRY FOLDER
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from ruamel.yaml import YAML

from trainmaster.rendering.pod import DEFAULT_IMAGE

ROOT = Path(__file__).parents[1]
CHART = ROOT / "helm/trainmaster"


def stated_versions() -> dict[str, str]:
    chart = YAML().load(CHART / "Chart.yaml")
    return {
        "pyproject.toml": tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"],
        "the chart's version": chart["version"],
        "the chart's appVersion": chart["appVersion"],
        "DEFAULT_IMAGE": DEFAULT_IMAGE.rpartition(":")[2],
    }


def package_chart(registry: str, folder: Path) -> None:
    """With its images' registry as the default, so that it installs without a value."""
    with tempfile.TemporaryDirectory() as scratch:
        values, yaml = Path(shutil.copytree(CHART, Path(scratch, CHART.name)), "values.yaml"), YAML()
        settings = yaml.load(values)
        settings["image"]["registry"] = registry.rstrip("/")
        yaml.dump(settings, values)
        subprocess.run(["helm", "package", values.parent, "--destination", folder], check=True)


def main(tag: str, registry: str, folder: str) -> None:
    if wrong := [f"{place} says {version}" for place, version in stated_versions().items() if tag != f"v{version}"]:
        sys.exit(f"The tag is {tag}, but {', '.join(wrong)}. Change those, and tag again.")
    if not registry:
        sys.exit("Say where to publish, as in REGISTRY=registry.example.com/team/")
    package_chart(registry, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
