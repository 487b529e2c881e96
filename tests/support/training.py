"""Runs the real rank processes, forked from a server that has torch imported, which saves seconds each time."""

import json
import multiprocessing
import os
import re
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from tests.support.jobs import manifest, merged, read_rows
from trainmaster.api.manifest import validate_job
from trainmaster.api.placement import Resources
from trainmaster.api.report import ASSIGNMENT_VARIABLE, Assignment, root_cause
from trainmaster.local.processes import reserve_port
from trainmaster.planning.environment import tuning_variables
from trainmaster.planning.plan import Planner
from trainmaster_trainer.runtime.channel import CHANNEL_VARIABLE, OPTIONS_VARIABLE, SCRATCH_VARIABLE, Update

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["tests.support.preload"])

SHORT_RUN = {
    "training": {"maxSteps": 4, "globalBatchSize": 6, "sequenceLength": 256},
    "optimizer": {"learningRate": 1e-3, "schedule": "constant", "warmupSteps": 0},
}

CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
CHAT_TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"

PRETRAINING = {
    "task": "pretrain",
    "data": {"train": [{"source": "pvc://data/text.txt"}], "validationFraction": 0.1},
    "training": {"sequenceLength": 32, "globalBatchSize": 8, "microBatchSize": 2},
}


def pretraining(name, **changes):
    return merged(PRETRAINING | {"model": {"source": f"pvc://data/{name}"}}, changes)


def _rank(environment, channel, hook):
    from trainmaster_trainer.run import rank

    os.environ.update(environment | {CHANNEL_VARIABLE: channel, OPTIONS_VARIABLE: "{}"})
    os.makedirs(environment[SCRATCH_VARIABLE], exist_ok=True)
    if hook:
        hook()
    rank.main()


@dataclass
class Result:
    folder: Path
    reason: str
    message: str
    report: object

    @property
    def metrics(self):
        return read_rows(self.folder / "metrics.jsonl")

    def column(self, key):
        return [line[key] for line in self.metrics if key in line]

    @property
    def losses(self):
        return self.column("loss")

    @property
    def weights(self):
        from safetensors.torch import load_file

        return load_file(self.folder / "model/model.safetensors")

    @property
    def checkpoints(self):
        return sorted(folder.name for folder in (self.folder / "checkpoints").iterdir())


def downloaded(store, prefix, folder):
    store.files.get(f"test/{prefix}/", f"{folder}/", recursive=True)
    return Result(folder, "", "", None)


_FINISHED = {}


class Trainer:
    def __init__(self, data, outputs):
        self.data, self.outputs = data, outputs
        self._runs = 0

    def __call__(
        self,
        folder=None,
        ranks=1,
        uid="test",
        expect="Completed",
        hook=None,
        environment=None,
        base=SHORT_RUN,
        preparation=None,
        **changes,
    ):
        """`hook` runs in each rank before it starts; it must be picklable. With `expect` None, any end will do."""
        self._runs += 1
        # Many tests compare with the same plain run. One that reads only the shared data folder is made once.
        key = json.dumps([ranks, base, changes], sort_keys=True)
        reusable = not (folder or hook or environment or re.search(r'"(/|s3:|gs:|az:|pvc://models)', key))
        if reusable and expect == "Completed" and key in _FINISHED:
            return _FINISHED[key]
        folder = folder or f"run-{self._runs}"
        location = f"pvc://models/{folder}"
        document = manifest(**merged(base, {"resources": {"nodes": ranks}, "output": {"location": location}}))
        spec = validate_job(merged(document, {"spec": changes})).spec
        volumes = {"data": str(self.data), "models": str(self.outputs)}
        assignment = Assignment(uid=uid, attempt=self._runs, spec=spec.for_trainer(), volumes=volumes)
        assignment.preparation = preparation
        updates = _run_ranks(
            assignment, Resources() if preparation else spec.resources, hook, _pod_variables(spec) | (environment or {})
        )
        said = [update.outcome for update in updates if update and update.outcome]
        reason, message = (root_cause(said).reason, root_cause(said).message) if said else ("Killed", "")
        assert expect in (reason, None), message
        result = Result(self.outputs / folder, reason, message, updates[0].report if updates[0] else None)
        if reusable and reason == "Completed":
            _FINISHED[key] = result
        return result


def _pod_variables(spec):
    return tuning_variables(spec, Planner.of(spec).verdict().plan) if spec.resources.gpu else {}


def _run_ranks(assignment, resources, hook, environment):
    reserved = reserve_port()
    shared = environment | {
        ASSIGNMENT_VARIABLE: json.dumps(assignment.to_json()),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(reserved.getsockname()[1]),
        "WORLD_SIZE": str(resources.ranks),
    }
    # The hub client reads its address when it is imported, so a mock hub needs a fresh interpreter.
    context = multiprocessing.get_context("spawn") if "HF_ENDPOINT" in environment else FORK_SERVER
    with reserved, tempfile.TemporaryDirectory() as folder:
        channels = [Path(folder, str(rank)) for rank in range(resources.ranks)]
        processes = [
            context.Process(
                target=_rank,
                args=(
                    shared
                    | {
                        SCRATCH_VARIABLE: f"{folder}/node-{rank // resources.ranks_per_node}",
                        "RANK": str(rank),
                        "LOCAL_RANK": str(rank % resources.ranks_per_node),
                    },
                    str(channel),
                    hook,
                ),
            )
            for rank, channel in enumerate(channels)
        ]
        try:
            for process in processes:
                process.start()
            running, limit = processes, 800
            while running := [process for process in running if process.exitcode is None]:
                assert wait([process.sentinel for process in running], limit), "a rank hangs"
                limit = 30  # the others have no supervisor to end them
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        lines = [[line for line in channel.read_text().splitlines() if '{"report"' in line] for channel in channels]
        return [Update.model_validate_json(said[-1]) if said else None for said in lines]


def on_file(name):
    return {"train": [{"source": f"pvc://data/{name}"}]}


PREFERENCE = {"task": "preference", "data": on_file("pairs.jsonl")}
DISTILL = {
    "task": "distill",
    "distillation": {"teacher": {"source": "pvc://data/qwen2"}},
    "data": on_file("six.jsonl"),
}
CLASSIFY = {"task": "classify", "data": on_file("topics.jsonl")}
KTO = {"task": "preference", "preference": {"loss": "kto"}, "data": on_file("rated.jsonl")}
REWARD = {"task": "reward", "data": on_file("pairs.jsonl")}
EMBED = {"task": "embed", "data": on_file("triplets.jsonl")}


def reward(name, **settings):
    return {"function": f"{Path(__file__).with_name('rewards.py')}:{name}"} | settings


def grpo(*rewards, **settings):
    own = {"rewards": list(rewards or [reward("token_sum")]), "generations": 4, "maxNewTokens": 8}
    return {"task": "grpo", "data": on_file("six.jsonl"), "grpo": own | settings}
