"""How many of the other tools' example configs import and pass `plan`: `python -m benchmarks.imports FOLDER...`.

Each folder is searched for YAML files. The files that they name are looked for in the folders above them.
"""

import collections
import json
import re
import sys
import tempfile
from pathlib import Path

from ruamel.yaml import YAML
from typer.testing import CliRunner

from benchmarks.common import print_table
from trainmaster.api.base import Json
from trainmaster.cli.main import app
from trainmaster.importing.translate import AXOLOTL, tool_of

ON_A_NODE = ("--gpus", "8", "--gpu", "h100-sxm")
ANY_LENGTH = ("--row-tokens", "256")  # the counts do not depend on its value


def is_for_our_tasks(tool: str, config: Json) -> bool:
    """By the objective alone. A model, adapter, optimizer or kind of row that we lack counts against us."""
    if tool == AXOLOTL:
        others = config.get("process_reward_model") or config.get("diffusion")
        return config.get("rl") in (None, "dpo", "ipo", "simpo", "kto", "grpo") and not others
    trains = config.get("do_train") or config.get("train_dataset")
    return bool(trains) and config.get("stage") != "ppo" and config.get("pref_loss") != "orpo"


def attempt(file: Path, *options: str) -> tuple[str, list[str], Json]:
    """The manifest, the keys that were refused, and the plan."""
    imported = CliRunner().invoke(app, ["import", str(file), *options], catch_exceptions=False)
    if imported.exit_code:
        keys = [re.sub(r"\[.*?\]", "[]", line.partition(": ")[0]) for line in imported.stderr.splitlines()[1:]]
        return "", list(dict.fromkeys(keys)) or ["(a key twice)"], {}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as manifest:
        print(imported.stdout, file=manifest, flush=True)
        planned = CliRunner().invoke(app, ["plan", manifest.name, "-o", "json"], catch_exceptions=False)
    return imported.stdout, [], json.loads(planned.stdout) if planned.stdout else {"message": planned.stderr}


def main(folders: list[str]) -> None:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    refused: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    reader = YAML(typ="safe")
    reader.allow_duplicate_keys = True  # as both tools do, so that such a config is counted
    for file in sorted(file for folder in folders for file in Path(folder).rglob("*.y*ml")):
        config = reader.load(file)
        if not (isinstance(config, dict) and (tool := tool_of(config))):
            continue
        facts = {"Published": True, "For our tasks": is_for_our_tasks(tool, config)}
        if facts["For our tasks"]:
            manifest, keys, plan = attempt(file)
            on_a_node = attempt(file, *ON_A_NODE, *ANY_LENGTH)[2]
            said = manifest.replace("\n#  ", "")  # comments are wrapped
            facts |= {
                "Imported": bool(manifest),
                "Pass plan": bool(plan.get("fits")),
                "of those, sized": bool(plan.get("fits") and plan.get("memoryBytes")),
                "of those, unsized": bool(plan.get("fits") and not plan.get("memoryBytes")),
                "of those, batch awaits --row-tokens": bool(plan.get("fits")) and "--row-tokens" in said,
                "of those, tokens weighed otherwise": bool(plan.get("fits")) and "each trained token" in said,
                "of those, 8-bit weights in 16": bool(plan.get("fits")) and "not rounded to 8 bits" in said,
                "of those, line break after the stop": bool(plan.get("fits")) and "The line break after" in said,
                "Pass plan with 8 H100s and --row-tokens": bool(on_a_node.get("fits")),
                "of those, checked against the card": bool(on_a_node.get("fits") and on_a_node.get("checked")),
            }
            refused[tool].update(keys)
            print(file, ", ".join(keys) or plan.get("message", "passes").strip(), file=sys.stderr)
        for name in (tool, "All"):
            counts[name].update({fact: int(holds) for fact, holds in facts.items()})
    tools = [*refused, "All"]
    rows = [{"Configs": fact} | {tool: counts[tool][fact] for tool in tools} for fact in counts["All"]]
    shares = {tool: f"{counts[tool]['Pass plan'] / counts[tool]['For our tasks']:.0%}" for tool in tools}
    print_table([*rows, {"Configs": "Share that passes"} | shares])
    for tool, keys_refused in refused.items():
        print(f"\n{tool}, refused by: " + ", ".join(f"{key} {count}" for key, count in keys_refused.most_common()))


if __name__ == "__main__":
    main(sys.argv[1:])
