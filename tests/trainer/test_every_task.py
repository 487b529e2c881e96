"""What holds for fine-tuning holds for each task built on it."""

import signal
from functools import partial

import pytest

from tests.support import hooks
from tests.support.jobs import job, merged
from tests.support.training import CLASSIFY, DISTILL, EMBED, KTO, PREFERENCE, REWARD, pretraining
from tests.trainer.test_resume import assert_same_run
from trainmaster.api.reasons import Failure
from trainmaster.planning.plan import Planner

pytestmark = pytest.mark.slow
TASKS = {
    "preference": PREFERENCE,
    "distill": DISTILL,
    "classify": CLASSIFY,
    "kto": KTO,
    "reward": REWARD,
    "embed": EMBED,
}
each_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)


@each_task
def test_no_layout_kill_or_resize_changes_the_losses(train, task):
    chosen = {"evaluation": {"everySteps": 1}, "checkpoints": {"everySteps": 1}, "output": {"export": "best"}}
    settings = merged(task, chosen | {"data": {"validationFraction": 0.3}, "training": {"globalBatchSize": 3}})
    expected = train(**settings)
    assert expected.report.checkpoints.best.validation_loss == min(expected.column("validationLoss"))
    kill = partial(hooks.signal_at, "training.trainer:Trainer.train_step", 3, signal.SIGKILL)
    train("killed", hook=kill, expect="Killed", **settings)
    assert_same_run(train("killed", **settings), expected)
    tensor = {
        "parallelism": {"context" if task is EMBED else "tensor": 2},
        "training": {"activationCheckpointing": "full", "microBatchSize": 1},
    }
    train("resized", ranks=2, hook=partial(hooks.stop_during_step, 2), expect="Preempted", **merged(settings, tensor))
    resized = train("resized", ranks=2, **merged(settings, {"training": {"packing": False, "microBatchSize": 1}}))
    for key in ("loss", "gradNorm", "validationLoss", "tokens"):
        assert resized.column(key) == pytest.approx(expected.column(key), abs=1e-4, rel=1e-4), key


@each_task
def test_megatron_refuses_it_by_name(task):
    with pytest.raises(Failure, match=f"task: {task['task']} does not run on megatron"):
        Planner.of(job(parallelism={"engine": "megatron"}, **task).spec).verdict()


def test_the_plan_counts_a_teacher_and_both_sides_of_a_pair():
    def parts(**changes):
        settings = {"model": {"preset": "llama3.2-1b"}, "resources": {"gpu": {}}, "training": {"microBatchSize": 1}}
        return Planner.of(job(**settings, **changes).spec).verdict().plan.memory_bytes

    taught = parts(task="distill", distillation={"teacher": {"source": "hf://meta-llama/Llama-3.1-8B"}})
    assert taught.weights - parts().weights == 2 * 8_030_261_248
    assert parts(task="preference").activations == 2 * parts().activations


@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
def test_berts_two_terms_are_logged_apart(train, engine):
    line = train(**pretraining("bert", parallelism={"engine": engine})).metrics[-1]
    assert line["loss"] == pytest.approx(line["maskedLoss"] + line["sentenceOrderLoss"])
    assert line["validationLoss"] == pytest.approx(line["validationMaskedLoss"] + line["validationSentenceOrderLoss"])
