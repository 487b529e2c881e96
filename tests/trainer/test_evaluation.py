"""A run is measured before and after training, once each, and no worse for it."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch

from tests.support import hooks, reference
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.marks import in_acceptance
from tests.support.models import download
from tests.support.paths import ROOT, require_external
from tests.support.squad import f1
from tests.support.training import CLASSIFY, PREFERENCE

pytestmark = pytest.mark.slow
ANSWERING = "sampling.sampler:Sampler.answers"


@pytest.fixture
def asked(data, tmp_path):
    rows = read_rows(data / "train.jsonl")[:7]
    rows[0]["answers"]["text"] = ["Something else", *rows[0]["answers"]["text"]]
    return {
        "data": {
            "train": [{"source": "pvc://data/six.jsonl"}],
            "validation": [{"source": write_rows(tmp_path / "held.jsonl", rows)}],
            "allowOverlap": True,
        },
        "training": {"maxSteps": 24},
        "optimizer": {"learningRate": 1e-2},
        "evaluation": {"everySteps": 24, "generate": {"maxNewTokens": 8}},
    }


def evaluation(result):
    return json.loads((result.folder / "evaluation.json").read_text())


def plain_scores(model, tokenizer, rows, limit):
    prompts = [f"Context: {row['context']} Question: {row['question']} Answer:" for row in rows]
    answers = [reference.answer(model.eval(), tokenizer, prompt, limit)[0].strip() for prompt in prompts]
    return answers, sum(f1(text, row["answers"]["text"]) for text, row in zip(answers, rows, strict=True)) / len(rows)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"ranks": 2, "lora": {}},
        in_acceptance({"ranks": 2, "parallelism": {"engine": "megatron", "tensor": 2}}),
        {"ranks": 3, "hook": partial(hooks.set_constant, "evaluation.generation:Generation", "is_sharded", True)},
    ],
    ids=["one rank", "lora", "megatron", "sharded"],
)
def test_the_scores_are_those_of_plain_transformers(train, data, asked, changes):
    result, rows = train(**asked | changes), read_rows(Path(asked["data"]["validation"][0]["source"]))
    start, tokenizer = reference.load(data / "llama")
    loss = reference.mean_loss(start, [reference.labelled(tokenizer, row) for row in rows]).item()
    before = plain_scores(start, tokenizer, rows, 8)
    trained = (
        peft.PeftModel.from_pretrained(start, result.folder / "adapter")
        if "lora" in changes
        else reference.load(result.folder / "model")[0]
    )
    after, found = plain_scores(trained, tokenizer, rows, 8), evaluation(result)
    for when, (answers, score) in (("before", before), ("after", after)):
        assert ([each[when] for each in found["samples"]], found[when]["f1"]) == (
            answers,
            pytest.approx(score, abs=1e-3),
        )
    assert (found["before"]["loss"], found["after"]["loss"]) == (
        pytest.approx(loss, abs=1e-4),
        result.column("validationLoss")[-1],
    )
    assert json.loads((result.folder / "run.json").read_text())["evaluation"] == {
        when: found[when] for when in ("before", "after")
    }
    assert result.report.evaluation.after == pytest.approx(found["after"], rel=1e-3)
    assert (result.column("step")[0], "lora" in changes or after[1] > before[1]) == (1, True)


def test_it_changes_no_training_loss(train, asked):
    with_dropout = {"model": {"config": {"attention_dropout": 0.2}}, "training": {"maxSteps": 4}}
    without = merged(asked, with_dropout | {"data": {"validation": None}, "evaluation": None})
    assert train(**merged(asked, with_dropout)).losses == train(**without).losses


def test_nothing_is_answered_twice_and_other_metrics_need_no_new_answers(train, asked):
    train("run", hook=partial(hooks.stop_during_step, 2), expect="Preempted", **asked)
    once = partial(hooks.raise_at, ANSWERING, 2, AssertionError())
    resumed = train("run", hook=once, **asked)
    found, unbroken = (evaluation(each) | {"measured": None, "checksum": None} for each in (resumed, train(**asked)))
    assert (found, resumed.report.warnings) == (unbroken, None)
    never = partial(hooks.raise_at, ANSWERING, 1, AssertionError())
    again = train("run", hook=never, **merged(asked, {"evaluation": {"generate": {"metrics": ["rougeL"]}}}))
    assert evaluation(again)["before"].keys() == evaluation(again)["after"].keys() == {"loss", "rougeL"}


def test_a_finished_run_can_be_scored_afterwards_and_a_longer_one_is_scored_anew(train, asked):
    short = merged(asked, {"training": {"maxSteps": 2}, "checkpoints": {"enabled": False}})
    train("run", **merged(short, {"evaluation": {"generate": None}}))
    scored = evaluation(
        train("run", hook=partial(hooks.raise_at, "training.trainer:Trainer.fit", 1, AssertionError()), **short)
    )
    assert scored["samples"] == evaluation(train(**short))["samples"]
    assert evaluation(train("run", **asked))["after"]["f1"] > scored["after"]["f1"]


def test_a_stop_among_the_last_answers_loses_no_finished_part(train, asked):
    parts = ("set_constant", "evaluation.generation", "_ROWS_PER_PART", 4)
    stopped = train("run", hook=partial(hooks.several, parts, ("signal_at", ANSWERING, 4)), expect="Preempted", **asked)
    assert stopped.report.model
    resumed = train("run", hook=partial(hooks.several, parts, ("raise_at", ANSWERING, 2, AssertionError())), **asked)
    assert evaluation(resumed)["samples"] == evaluation(train(**asked))["samples"]


def test_no_number_of_stops_among_them_counts_as_a_crash(train, asked):
    short = merged(asked, {"training": {"maxSteps": 1}})
    for call in (1, 2, 1, 1):
        train("run", hook=partial(hooks.signal_at, ANSWERING, call), expect="Preempted", **short)
    assert evaluation(train("run", **short))["change"].keys() == {"loss", "exactMatch", "f1"}


@pytest.mark.parametrize("call", [1, 2], ids=["before", "after"])
def test_an_error_while_answering_costs_only_the_answers(train, asked, call):
    result = train(
        ranks=2, hook=partial(hooks.raise_at, ANSWERING, call, torch.OutOfMemoryError("no room"), 1), **asked
    )
    assert "no room" in result.report.warnings[0]
    assert evaluation(result)["verdict"] == "unclear" or call == 1
    assert ("f1" in evaluation(result)["before"], "f1" in evaluation(result)["after"]) == (True, call == 1)


def test_answering_that_kills_the_ranks_is_given_up(train, asked):
    killed = partial(hooks.signal_at, ANSWERING, 1, signal.SIGKILL)
    ends = [train("run", hook=killed, expect=None, **merged(asked, {"training": {"maxSteps": 1}})) for _ in range(6)]
    assert [each.reason for each in ends] == ["Killed"] * 5 + ["Completed"]
    assert (ends[-1].losses != [], "no answers" in ends[-1].report.warnings[0]) == (True, True)


@pytest.mark.parametrize(
    ("task", "metric"), [(PREFERENCE, "rewardAccuracy"), (CLASSIFY, "accuracy")], ids=["dpo", "classify"]
)
def test_each_task_has_a_baseline_of_its_own_metrics(train, task, metric):
    found = evaluation(
        train(
            **merged(
                task,
                {
                    "data": {"validation": task["data"]["train"], "allowOverlap": True},
                    "evaluation": {"generate": {"maxNewTokens": 2}},
                },
            )
        )
    )
    assert metric in found["before"].keys() & found["after"].keys()
    assert len(found["samples"]) == (6 if task is PREFERENCE else 0)


def test_files_of_the_users_keep_their_names(train, asked, outputs):
    (outputs / "run").mkdir()
    train("run", **merged(asked, {"training": {"maxSteps": 1}}))
    theirs = [outputs / "run" / name for name in ("evaluation.json", "report.html", "model/README.md")]
    for file in theirs:
        file.write_text("{}" if file.suffix == ".json" else "Mine. " + file.read_text())
    contents = [file.read_text() for file in theirs]
    assert train("run", **asked).report.report_page == "pvc://models/run/trainmaster-report.html"
    assert [file.read_text() for file in theirs] == contents
    assert all(file.with_name(f"trainmaster-{file.name}").exists() for file in theirs)


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("ranks", [1, 2])
def test_smollm2s_f1_on_squad_is_an_independent_scorers(data, tmp_path, ranks):
    folder, output = require_external("data/squad-validation.jsonl").parent, tmp_path / "output"
    settings = [f"--set=resources.nodes={ranks}", f"--set=output.location={output}", f"--volume=data={folder}"]
    plain = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    subprocess.run(
        [sys.executable, "-m", "trainmaster", "run", ROOT / "examples/smollm2-squad.yaml", *settings],
        check=True,
        env=plain,
    )
    found, rows = json.loads((output / "evaluation.json").read_text()), read_rows(folder / "squad-validation.jsonl")
    by_prompt = {f"Context: {row['context']} Question: {row['question']} Answer:": row for row in rows}
    rows = [by_prompt[each["prompt"]] for each in found["samples"]]
    for when, source in (("before", download("HuggingFaceTB/SmolLM2-135M")), ("after", output / "model")):
        score = plain_scores(*reference.load(source), rows, 16)[1]
        print(
            f"{ranks} ranks, {len(rows)} rows, {when}: F1 {found[when]['f1']:.2f}, and by the other scorer {score:.2f}"
        )
        assert found[when]["f1"] == pytest.approx(score, abs=1e-3)
