import json
import signal
from functools import partial

import pytest

from tests.support import hooks
from tests.support.jobs import merged
from tests.support.marks import in_acceptance
from tests.support.training import PREFERENCE, grpo

pytestmark = pytest.mark.slow
HELD_OUT = {"data": {"validation": [{"source": "pvc://data/validation.jsonl"}]}}
RATES = {"sweep": {"parameters": {"optimizer.learningRate": [1e-5, 3e-3, 1e30, 1e-4]}}, "training": {"maxSteps": 8}}


def recorded(result):
    return json.loads((result.folder / "sweep.json").read_text())


def test_the_winner_is_the_same_job_run_alone_also_after_a_kill(train):
    common = HELD_OUT | {"lora": {"dropout": 0.1}, "evaluation": {"generate": {"maxNewTokens": 4}}}
    alone = train(**common, training={"maxSteps": 8}, optimizer={"learningRate": 3e-3})
    kill = partial(hooks.signal_at, "training.trainer:Trainer.train_step", 10, signal.SIGKILL)
    train("sweep", hook=kill, expect="Killed", **common, **RATES)
    swept = train("sweep", **common, **RATES)
    record, weights = recorded(swept), "adapter/adapter_model.safetensors"
    assert (record["best"], [each["steps"] for each in record["trials"]][::3]) == (1, [2, 4])
    assert (record["trials"][2]["score"], record["trials"][0]["lessTheBest"]["low"] > 0) == (None, True)
    assert (swept.losses, swept.report.evaluation) == (alone.losses, alone.report.evaluation)
    assert (swept.folder / weights).read_bytes() == (alone.folder / weights).read_bytes()
    assert (swept.report.model, swept.report.sweep.best) == ("pvc://models/sweep/adapter", 1)
    assert "lost: " in (swept.folder / "report.html").read_text()
    assert not list(swept.folder.glob("trials/*/cache"))
    no_step = partial(hooks.raise_at, "training.trainer:Trainer.fit", 1, AssertionError())
    assert train("sweep", hook=no_step, **common, **RATES).report.commits == swept.report.commits
    for changed in (merged(RATES, {"sweep": {"parameters": {"optimizer.learningRate": [1e-3]}}}), {}):
        train("sweep", expect="OutputConflict", **common, **changed)


def test_what_trials_share_is_made_once(train, tmp_path):
    job = merged(PREFERENCE, {"data": {"validationFraction": 0.3}, "evaluation": {"generate": {"maxNewTokens": 4}}})
    once = ("engines.fsdp2.frozen:ShardedFrozenModel.__init__", "evaluation.validation:LossValidation.baseline")
    hook = partial(hooks.several, *(("raise_at", each, 2, AssertionError(each)) for each in once))
    swept = train(ranks=2, hook=hook, lora={}, sweep={"parameters": {"lora.rank": [2, 4, 8]}}, **job)
    best = recorded(swept)["trials"][recorded(swept)["best"]]["settings"]["lora.rank"]
    assert swept.losses == train(ranks=2, lora={"rank": best}, **job).losses


@pytest.mark.parametrize(
    ("job", "metric"),
    [
        in_acceptance(HELD_OUT | {"parallelism": {"engine": "megatron"}}, "validationLoss"),
        in_acceptance(merged(grpo(), HELD_OUT), "reward"),
        in_acceptance(HELD_OUT | {"evaluation": {"generate": {"maxNewTokens": 4}}}, "f1"),
    ],
)
def test_other_engines_tasks_and_metrics(train, job, metric):
    rates = [1e-4, 1e-3]
    swept = train(sweep={"parameters": {"optimizer.learningRate": rates}, "metric": metric}, **job)
    alone = train(optimizer={"learningRate": rates[recorded(swept)["best"]]}, **job)
    assert (swept.losses, swept.report.evaluation) == (alone.losses, alone.report.evaluation)


def test_a_sweep_in_which_every_trial_diverges_fails(train):
    failed = train(expect="NonFiniteLoss", sweep={"parameters": {"optimizer.learningRate": [1e30, 1e31]}}, **HELD_OUT)
    assert ("every trial was lost" in failed.message, failed.report.model) == (True, None)
