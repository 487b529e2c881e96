"""A prefix that is computed once gives the loss and the gradients of the plain path."""

from functools import partial

import pytest
import torch

from tests.support import hooks
from tests.support.jobs import merged, write_rows
from tests.support.training import CLASSIFY, DISTILL, PREFERENCE
from tests.support.trees import tree_rows
from tests.trainer.test_resume import assert_same_run

pytestmark = pytest.mark.slow


@pytest.fixture
def trees(tmp_path):
    rows = {"train": [{"source": write_rows(tmp_path / "trees.jsonl", tree_rows(40))}]}
    return {"data": rows, "training": {"maxSteps": 6, "globalBatchSize": 16, "sequenceLength": 64}}


@pytest.mark.parametrize(
    ("name", "ranks", "changes"),
    [
        ("llama", 1, {}),
        ("gpt2", 2, {"training": {"microBatchSize": 1, "activationCheckpointing": "selective"}}),
        ("mistral", 2, {"lora": {}, "training": {"activationCheckpointing": "full"}}),
        ("qwen2", 2, {"parallelism": {"tensor": 2}}),
    ],
    ids=["plain", "small passes", "window, lora, recomputation", "tensor"],
)
def test_random_trees(train, trees, tmp_path, name, ranks, changes):
    def gradients(ranks, settings):
        hook = partial(hooks.instead_of_training, hooks.save_gradients, tmp_path / "gradients")
        plan = train(
            ranks=ranks, hook=hook, model={"source": f"pvc://data/{name}"}, **merged(trees, settings)
        ).report.plan
        return plan.share_prefixes, torch.load(tmp_path / "gradients")

    is_shared, shared = gradients(ranks, changes)
    was_shared, plain = gradients(1, {"lora": changes.get("lora"), "training": {"packing": False}})
    assert (is_shared, was_shared, len(plain)) == (True, False, 6)
    torch.testing.assert_close(shared, plain, atol=1e-5, rtol=0)


def test_a_resumed_run_is_bit_identical_and_the_saving_is_shown(train, preview, trees):
    train("run", ranks=2, hook=partial(hooks.stop_during_step, 3), expect="Preempted", **trees)
    resumed, plain = train("run", ranks=2, **trees), train(**merged(trees, {"training": {"sharePrefixes": False}}))
    assert_same_run(resumed, train(ranks=2, **trees))
    assert resumed.column("tokens") == plain.column("tokens") == plain.column("computedTokens")
    saving = 1 - sum(resumed.column("computedTokens")) / sum(resumed.column("tokens"))
    assert saving > 0.25
    assert resumed.report.progress.shared_tokens == pytest.approx(saving, abs=0.1)
    assert preview(resources={"nodes": 2}, **trees)["sharedTokens"] == pytest.approx(saving, abs=0.05)


@pytest.mark.parametrize("task", [PREFERENCE, DISTILL, CLASSIFY], ids=lambda task: task["task"])
def test_each_task_shares_and_gives_the_same_losses(train, task):
    task = merged(task, {"training": {"globalBatchSize": 9}})  # more than there are rows, so some come twice
    shared, plain = train(**task), train(**merged(task, {"training": {"sharePrefixes": False}}))
    assert shared.losses == pytest.approx(plain.losses, abs=1e-5)
    assert sum(shared.column("computedTokens")) < 0.8 * sum(shared.column("tokens"))


def test_the_probe_turns_it_off_where_a_branch_gets_other_logits(train):
    result = train(hook=hooks.forget_ancestors, training={"sharePrefixes": True})
    assert (result.report.plan.share_prefixes, "other logits" in result.report.warnings[0]) == (False, True)
    assert result.losses == pytest.approx(train().losses, abs=1e-5)
