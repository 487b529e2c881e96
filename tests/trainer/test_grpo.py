"""GRPO against TRL, and what a run does when its rewards fail or teach nothing."""

import json
import shutil
import signal
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.support import hooks, rewards
from tests.support.chats import PLAIN_TEMPLATE
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.training import grpo, reward
from tests.trainer.test_resume import assert_same_run
from trainmaster.api.report import MountedInputs

pytestmark = pytest.mark.slow
SMOOTH = {"learningRate": 0.03, "epsilon": 0.01, "weightDecay": 0, "gradientClip": 0}


@pytest.fixture(scope="module")
def model(data, tmp_path_factory):
    """Its answers often end, since it has many stop tokens."""
    folder = shutil.copytree(data / "llama", tmp_path_factory.mktemp("stopping") / "model")
    transformers.GenerationConfig(eos_token_id=list(range(0, 401, 9))).save_pretrained(folder)
    return folder


def trl_steps(policy, folder, noted, settings, scratch):
    """The losses and gradients of TRL's own training loop, given these answers and rewards."""
    import datasets
    import trl

    tokenizer, gradients = transformers.AutoTokenizer.from_pretrained(folder), []
    known = {(line["step"], tuple(tokenizer(line["prompt"]).input_ids)): line for line in noted}

    class Fixed(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            self.lines = [known[self.state.global_step, tuple(ids)] for ids in prompt_ids[::4]]
            return [ids for line in self.lines for ids in line["ids"]], None, None

    class Noting(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            named = model.named_parameters()
            gradients.append(
                {
                    name.removeprefix("base_model.model."): each.grad.clone()
                    for name, each in named
                    if each.requires_grad
                }
            )

    options = {
        "max_steps": 2,
        "per_device_train_batch_size": 24,
        "num_generations": 4,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
    }
    options |= {
        "learning_rate": 0.03,
        "adam_epsilon": 0.01,
        "adam_beta2": 0.95,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
    }
    options |= {
        "beta": settings["beta"],
        "temperature": settings["temperature"],
        "mask_truncated_completions": settings["maskTruncated"],
    }
    trainer = Fixed(
        policy,
        lambda **_: [value for line in trainer.lines for value in line["rewards"]],
        trl.GRPOConfig(
            scratch, **options, report_to=[], save_strategy="no", disable_tqdm=True, gradient_checkpointing=False
        ),
        datasets.Dataset.from_list([{"prompt": line["prompt"]} for line in noted if not line["step"]]),
        processing_class=tokenizer,
        callbacks=[Noting()],
    )
    trainer.train()
    return trainer.state.log_history[:2], gradients


@pytest.mark.parametrize(
    ("ranks", "lora", "beta", "temperature", "masks"),
    [(1, None, 0, 1, False), (2, None, 0.5, 0.7, False), (1, {}, 0.5, 1, True), (2, {}, 0, 0.7, False)],
)
def test_losses_and_gradients_are_trls(train, model, tmp_path, ranks, lora, beta, temperature, masks):
    settings = {"beta": beta, "temperature": temperature, "maskTruncated": masks}
    job = grpo(reward("noted"), **settings) | {"model": {"source": str(model)}, "optimizer": SMOOTH}
    job |= {"training": {"maxSteps": 2, "microBatchSize": 1}} | ({} if lora is None else {"lora": lora})
    hook = partial(hooks.note_gradients, tmp_path / "gradients")
    result = train(ranks=ranks, hook=hook, environment={"NOTED": str(tmp_path / "noted")}, **job)
    policy = transformers.AutoModelForCausalLM.from_pretrained(model)
    if lora is not None:
        start = train(
            "start",
            hook=partial(hooks.instead_of_training, hooks.nothing),
            environment={"NOTED": str(tmp_path / "unused")},
            **job,
        )
        adapted = peft.get_peft_model(policy, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        peft.set_peft_model_state_dict(adapted, peft.load_peft_weights(str(start.folder / "adapter")))
        policy = adapted
    logs, expected = trl_steps(policy, model, read_rows(tmp_path / "noted"), settings, tmp_path)
    for line, log, ours, theirs in zip(result.metrics, logs, torch.load(tmp_path / "gradients"), expected, strict=True):
        for key, name in {
            "loss": "loss",
            "reward": "reward",
            "rewardStd": "reward_std",
            "completionLength": "completions/mean_length",
        }.items():
            assert line[key] == pytest.approx(log[name], abs=1e-5), key
        assert line["kl"] == pytest.approx(log.get("kl", 0), abs=1e-5)
        assert masks or line["entropy"] == pytest.approx(log["entropy"], abs=1e-4), (
            "the sampler has the trained weights"
        )
        torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)
        assert 0 < line["cutFraction"] < 1 and 0 < line["groupsWithSignal"] < 1
    assert (result.metrics[1]["kl"] > 1e-4) == bool(beta)


def test_rows_whose_answers_earn_the_same_are_not_computed(train, tmp_path):
    def first_step(beta):
        job = grpo(reward("noted"), beta=beta) | {"training": {"maxSteps": 2}}
        return train(environment={"NOTED": str(tmp_path / "noted")}, **job).metrics[0]

    skipping, whole = first_step(0), first_step(1e-30)
    assert skipping["gradNorm"] == pytest.approx(whole["gradNorm"], rel=1e-5)
    assert skipping["computedTokens"] < 0.75 * whole["computedTokens"] < whole["tokens"] / 3


@pytest.mark.parametrize("more", [{}, {"lora": {"quantize": "nf4"}}], ids=["full", "qlora"])
def test_a_killed_run_resumes_to_the_same_weights_and_ranks_change_only_rounding(train, more):
    job = merged(
        grpo(reward("token_sum"), reward("noisy", weight=0.5), {"metric": "f1"}, beta=0.1),
        {"data": {"validationFraction": 0.3}},
    )
    job |= {
        "checkpoints": {"everySteps": 1},
        "training": {"globalBatchSize": 3},
        "evaluation": {"everySteps": 2},
    } | more
    job |= {"lora": more["lora"] | {"merge": True}} if more else {}
    expected = train(**job)
    train(
        "killed",
        hook=partial(hooks.signal_at, "sampling.decoding:Decoding.step", 33, signal.SIGKILL),
        expect="Killed",
        **job,
    )
    train("killed", hook=partial(hooks.signal_at, "sampling.decoding:Decoding.step", 12), expect="Preempted", **job)
    assert_same_run(train("killed", **job), expected)
    sharded = train(ranks=2, **job)
    for key in ("loss", "gradNorm", "reward", "kl", "validationReward"):
        assert sharded.column(key) == pytest.approx(expected.column(key), abs=1e-4, rel=1e-4), key
    line = expected.metrics[0]
    assert line["reward"] == pytest.approx(line["rewards/token_sum"] + line["rewards/noisy"] / 2 + line["rewards/f1"])


def test_it_learns_and_says_so(train, tmp_path):
    rows = [{"prompt": f"Number {number}:"} for number in range(40)]
    data = {"train": [{"source": write_rows(tmp_path / "rows.jsonl", rows)}], "validationFraction": 0.4}
    result = train(
        **grpo(reward("vowels"), generations=8)
        | {"data": data, "training": {"maxSteps": 15}, "optimizer": {"learningRate": 0.01}}
    )
    scores, page = result.report.evaluation, (result.folder / "report.html").read_text()
    assert scores.verdict == "better" and scores.change["reward"].low > 0
    assert scores.after["reward"] == pytest.approx(result.metrics[-1]["validationReward"], rel=1e-4)
    assert {"reward", "completionLength", "entropy", "rewards/vowels"} <= result.report.progress.metrics.keys()
    assert all(
        text in page for text in ("Answers during training", "Step 15", "Entropy", "The model got better: reward")
    )


def test_a_function_gets_chats_and_columns_as_trl_gives_them(train, data, tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": f"Say {number}"}]} | ({"topic": "abc"} if number else {})
        for number in range(6)
    ]
    source = {"train": [{"source": write_rows(tmp_path / "rows.jsonl", rows)}]}
    source["chatTemplate"] = PLAIN_TEMPLATE
    line = train(**grpo(reward("talkative")) | {"data": source, "lora": {"alsoTrain": ["lm_head"]}}).metrics[0]
    assert line["logged/topicLength"] == 2.5
    assert line["samples"][0]["extras"] == {"shape": "user/assistant"}
    assert line["samples"][0]["prompt"].endswith("<|endoftext|>assistant: ")


@pytest.mark.parametrize(("base", "ranks"), [("qwen2", 2), ("bert", 1)])
def test_a_reward_model_scores_as_transformers_does(train, data, tmp_path, base, ranks):
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(data / base, num_labels=1).eval()
    scorer.save_pretrained(tmp_path / "scorer")
    (tokenizer := transformers.AutoTokenizer.from_pretrained(data / base)).save_pretrained(tmp_path / "scorer")
    result = train(ranks=ranks, **grpo({"model": {"source": str(tmp_path / "scorer")}}))
    for sample in (sample for line in result.metrics for sample in line["samples"]):
        expected = scorer(**tokenizer(sample["prompt"] + sample["answer"], return_tensors="pt")).logits.item()
        assert sample["reward"] == pytest.approx(expected, abs=1e-5)
    refused = train(expect="UnsupportedModel", **grpo({"model": {"source": f"pvc://data/{base}"}}))
    assert "spec.grpo.rewards[0].model" in refused.message and "has no head for scores" in refused.message


def test_a_function_that_fails_in_training_is_named_with_its_row_and_the_steps_so_far_are_saved(train):
    result = train(ranks=2, expect="FunctionFailed", **grpo(reward("breaks_at_step_three")))
    assert "breaks_at_step_three raised ZeroDivisionError in line" in result.message
    assert "six.jsonl, line" in result.message
    assert result.checkpoints == ["step-00000002-w1"]


def test_preparation_calls_each_function(train):
    result = train(
        expect="FunctionFailed", preparation=MountedInputs(), **grpo(reward("vowels"), reward("needs_a_column"))
    )
    assert "rewards[1].function" in result.message and "needs solution" in result.message


def test_the_source_of_a_function_and_of_its_helpers_belongs_to_the_run(train, tmp_path):
    shutil.copy(rewards.__file__, tmp_path / "helpers.py")
    Path(tmp_path, "own.py").write_text("from helpers import token_sum as score\n")
    job = grpo({"function": f"{tmp_path}/own.py:score"})
    train("run", **job)
    Path(tmp_path, "helpers.py").write_text(Path(rewards.__file__).read_text().replace("% 7", "% 5"))
    assert "the source of grpo.rewards[0].function" in train("run", expect="OutputConflict", **job).message


@pytest.mark.parametrize(("steps", "last"), [(1000, 21), (3, 2)])
def test_rewards_that_never_differ_end_the_job_without_a_model(train, steps, last):
    result = train(expect="NoRewardSignal", **grpo(reward("constant")) | {"training": {"maxSteps": steps}})
    assert [line["gradNorm"] for line in result.metrics] == [0] * last
    assert "the mean was 0.1" in result.message and not (result.folder / "model").exists()


def test_a_task_that_is_solved_ends_early_with_its_model(train):
    job = grpo(reward("solved_at_step_two"), patienceSteps=3) | {"training": {"maxSteps": 100}}
    assert "Stopped early, after step 4: the rewards have risen" in train("run", **job).message
    assert len(train("run", **job).metrics) == 4
    assert json.loads((train.outputs / "run/run.json").read_text())["result"]["step"] == 4
