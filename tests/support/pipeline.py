"""The example of a pipeline, on a tiny model."""

import json
import shutil

from tests.support.jobs import merged
from tests.support.paths import ROOT
from trainmaster.api.manifest import load_jobs


def tiny_pipeline(outputs, **last):
    """By name. Its files are copied to pvc://models/examples. `last` changes the job that approves."""
    shutil.copytree(ROOT / "examples", outputs / "examples", dirs_exist_ok=True)
    text = json.dumps([each.stated() for each in load_jobs(ROOT / "examples/pipeline/pipeline.yaml")])
    text = text.replace("hf://HuggingFaceTB/SmolLM2-135M", "pvc://data/llama").replace(
        "runs/pipeline/", "pvc://models/"
    )
    jobs = {each["metadata"]["name"]: each for each in json.loads(text.replace("examples/", "pvc://models/examples/"))}
    lenient = {"evaluation": {"require": {"f1": {"atLeast": 0}, "is_brief": {"atLeast": 0}}}}
    return jobs | {"approve": merged(jobs["approve"], {"spec": merged(lenient, last)})}
