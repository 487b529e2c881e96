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
from trainmaster.importing.axolotl.job import WITHOUT_IMAGES
from trainmaster.importing.recipe import QUANTIZED
from trainmaster.importing.translate import AXOLOTL, LLAMA_FACTORY, tool_of

ON_A_NODE = ("--gpus", "8", "--gpu", "h100-sxm")
ANY_LENGTH = ("--row-tokens", "256")  # the counts do not depend on its value
# Each turns on a stored form of a model, or a method (an adapter, optimizer, schedule or loss) that we lack.
LACKED_KEYS = {
    AXOLOTL: """gptq llama4_linearized_experts qat use_onebitllms llmcompressor peft relora lisa_n_layers
        use_eaft center_rewards_coefficient lr_quadratic_warmup""",
    LLAMA_FACTORY: """kt_weight_path use_adam_mini use_apollo use_badam use_galore loraplus_lr_ratio pissa_init
        use_llama_pro mixture_of_depths use_asft_loss use_dft_loss use_eaft_loss""",
}
IN_REACH = "Ask for no model or method that we lack"


def is_for_our_tasks(tool: str, config: Json) -> bool:
    """By the objective alone. A model, adapter, optimizer or kind of row that we lack counts against us."""
    if tool == AXOLOTL:
        others = config.get("process_reward_model") or config.get("diffusion")
        return config.get("rl") in (None, "dpo", "ipo", "simpo", "kto", "grpo") and not others
    trains = config.get("do_train") or config.get("train_dataset")
    return bool(trains) and config.get("stage") != "ppo" and config.get("pref_loss") != "orpo"


def _is_set(config: Json, keys: str) -> bool:
    return any(config.get(key) for key in keys.split())


def asks_for_what_we_lack(tool: str, config: Json) -> bool:
    """A model or a method, told from the config's keys alone. Ways to read, mix or tokenize rows are neither."""
    model = str(config.get("base_model") or config.get("model_name_or_path") or config.get("model"))
    if QUANTIZED.search(model.rpartition("/")[2]) or _is_set(config, LACKED_KEYS[tool]):
        return True
    if tool == AXOLOTL:
        trains_a_part = "language_model" not in str(config.get("unfrozen_parameters") or "language_model")
        return trains_a_part or bool(config.get("processor_type") and WITHOUT_IMAGES.search(model))
    adapter = config.get("finetuning_type") or (config.get("peft_config") or {}).get("name")
    return adapter in ("oft", "freeze") or str(config.get("template")).startswith("moss")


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
            in_reach = not asks_for_what_we_lack(tool, config)
            facts |= {
                "Imported": bool(manifest),
                "Pass plan": bool(plan.get("fits")),
                "of those, sized": bool(plan.get("fits") and plan.get("memoryBytes")),
                "of those, unsized": bool(plan.get("fits") and not plan.get("memoryBytes")),
                "of those, batch awaits --row-tokens": bool(plan.get("fits")) and "--row-tokens" in said,
                "of those, tokens weighed otherwise": bool(plan.get("fits")) and "each trained token" in said,
                "of those, 8-bit weights in 16": bool(plan.get("fits")) and "not rounded to 8 bits" in said,
                "of those, line break after the stop": bool(plan.get("fits")) and "line break after" in said,
                "Pass plan with 8 H100s and --row-tokens": bool(on_a_node.get("fits")),
                "of those, checked against the card": bool(on_a_node.get("fits") and on_a_node.get("checked")),
                IN_REACH: in_reach,
                "of those, pass plan": in_reach and bool(plan.get("fits")),
            }
            refused[tool].update(keys)
            outcome = ", ".join(keys) or plan.get("message", "passes").strip()
            print(file, outcome + " (lacked)" * (not in_reach), file=sys.stderr)
        for name in (tool, "All"):
            counts[name].update({fact: int(holds) for fact, holds in facts.items()})
    tools = [*refused, "All"]
    rows: list[Json] = [{"Configs": fact} | {tool: counts[tool][fact] for tool in tools} for fact in counts["All"]]
    for title, part, whole in (
        ("Share that passes", "Pass plan", "For our tasks"),
        ("Share that passes, without models and methods that we lack", "of those, pass plan", IN_REACH),
    ):
        rows.append({"Configs": title} | {tool: f"{counts[tool][part] / counts[tool][whole]:.1%}" for tool in tools})
    print_table(rows)
    for tool, keys_refused in refused.items():
        print(f"\n{tool}, refused by: " + ", ".join(f"{key} {count}" for key, count in keys_refused.most_common()))


if __name__ == "__main__":
    main(sys.argv[1:])
