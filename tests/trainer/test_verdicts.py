"""A difference has its interval, a verdict claims no more than that, and no score is of rows that were trained on."""

import json

import numpy as np
import pytest

from tests.support import reference
from tests.support.jobs import job, merged, read_rows, write_rows
from tests.support.training import CLASSIFY, PREFERENCE
from trainmaster_trainer.data.holdout import hold_out, pick_rows
from trainmaster_trainer.evaluation.answer_scores import measure_answers
from trainmaster_trainer.evaluation.intervals import change, changes, jackknife
from trainmaster_trainer.evaluation.score_file import ScoreFile, verdict
from trainmaster_trainer.tools.compare import compare

CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'


def measured(name, values, key=""):
    parts = np.stack([values, np.ones(len(values))], axis=1)
    return jackknife(parts, lambda total: {name: float(total[0] / total[1])}, len(values), key)


def verdict_of(name, before, after):
    return verdict(changes(measured(name, before), measured(name, after)), [name])


NOISE = {
    "loss": lambda rolls, rows: rolls.lognormal(size=rows),
    "f1": lambda rolls, rows: 100 * rolls.beta(0.3, 0.5, rows),
    "exactMatch": lambda rolls, rows: 100.0 * (rolls.random(rows) < 0.5),
    "accuracy": lambda rolls, rows: 1.0 * (rolls.random(rows) < 0.9),
}


@pytest.mark.parametrize("rows", [1, 2, 3, 6, 20, 200])
@pytest.mark.parametrize("name", NOISE)
def test_noise_is_called_better_or_worse_in_at_most_8_percent_of_200_trials(name, rows):
    rolls = np.random.default_rng(rows)
    found = [verdict_of(name, NOISE[name](rolls, rows), NOISE[name](rolls, rows)) for _ in range(200)]
    print(name, rows, 200 - found.count("unclear"))
    assert found.count("unclear") >= 184


@pytest.mark.parametrize(("rows", "quantile"), [(2, 12.706), (6, 2.571), (30, 2.045), (1001, 1.962)])
def test_the_interval_of_a_loss_is_students_paired_one(rows, quantile):
    before, after = np.random.default_rng(0).normal(size=(2, rows))
    reach = quantile * (after - before).std(ddof=1) / rows**0.5
    found, mean = change("loss", measured("loss", before), measured("loss", after)), (after - before).mean()
    assert (found.rows, found.low, found.high) == pytest.approx((rows, mean - reach, mean + reach), abs=1e-3 * reach)


def test_a_change_of_the_size_of_rounding_is_unclear_though_every_row_has_it():
    losses = np.linspace(5, 6, 300)
    assert [verdict_of("loss", losses, losses - step) for step in (1e-6, -1e-6, 1e-3)] == ["unclear"] * 2 + ["better"]


def test_a_real_change_is_seen_and_a_lower_loss_is_better():
    low, high = np.arange(20.0), np.arange(20.0) * 1.1 + 30
    assert [verdict_of("f1", low, high), verdict_of("f1", high, low)] == ["better", "worse"]
    assert [verdict_of("loss", low, high), verdict_of("loss", high, low)] == ["worse", "better"]


def test_scores_that_disagree_or_are_missing_give_no_verdict():
    up, down = {"rows": 9, "low": 1, "high": 2}, {"rows": 9, "low": -2, "high": -1}
    assert verdict({"toolCall": up, "undueCalls": up}, ["toolCall"]) == "unclear"
    assert verdict({"f1": up, "exactMatch": down}, ["f1"]) == "unclear"
    losses = {
        f"{when}.validation": measured("loss", np.arange(9.0) * scale + scale).to_json()
        for when, scale in (("before", 2), ("after", 1))
    }
    assert [ScoreFile(losses, []).content(asked)["verdict"] for asked in ([], ["f1"])] == ["better", "unclear"]


def test_every_call_of_a_chat_is_scored_and_so_is_one_that_was_not_due():
    right, rows = [[CALL], ["It is 5."], [CALL], [CALL], ["Done."]], [0, 0, 1, 1, 1]
    found = measure_answers(["toolCall", "exactMatch"], [CALL, "It is 5.", CALL, "No.", CALL], right, rows=rows)
    assert found.scores == {"toolCall": 50, "undueCalls": 50, "exactMatch": 50}
    assert found.rows == {"toolCall": 3, "undueCalls": 2, "exactMatch": 2}


class Keys(list):
    def group(self, index, epoch):
        return self[index]


def rows_in(dataset):
    return [dataset.group(index, 0) for index in range(len(dataset))]


@pytest.mark.parametrize("seed", range(10))
def test_copies_of_a_held_out_row_are_not_trained_on_and_no_other_row_is_lost(seed):
    parts = [Keys(each) for each in np.random.default_rng(seed).integers(60, size=(2, 40))]
    spec = job(data={"validationFraction": 0.2, "testFraction": 0.2}, training={"seed": seed}).spec
    splits = hold_out(parts, [], spec, pick_rows(list(map(np.array, parts)), [], spec))
    trained, held = [rows_in(each) for each in splits.train], [rows_in(each) for each in splits.held_out.values()]
    assert not {*trained[0], *trained[1]} & {*held[0], *held[1]}
    assert {*trained[0], *trained[1], *held[0], *held[1]} == {*parts[0], *parts[1]}
    assert all(own.count(key) == part.count(key) for own, part in zip(trained, parts, strict=True) for key in own)


def test_a_pattern_for_training_leaves_the_validation_file_out_and_shared_rows_are_not_scored(preview, tmp_path):
    rows = [{"prompt": f"{number}:", "completion": "Yes."} for number in range(9)]
    write_rows(tmp_path / "a.jsonl", rows[:6])
    held = [{"source": write_rows(tmp_path / "held.jsonl", rows[4:])}]
    found = preview(data={"train": [{"source": f"{tmp_path}/*.jsonl"}], "validation": held})
    assert (found["kept"], found["warnings"]) == (
        6,
        ["2 validation rows are also in data.train, and so are not scored."],
    )


@pytest.mark.parametrize(("task", "name"), [("sft", "train.jsonl"), ("pretrain", "text.txt")])
def test_validating_on_the_training_file_is_refused_unless_it_is_meant(preview, task, name):
    both = dict.fromkeys(("train", "validation"), ({"source": f"pvc://data/{name}"},))
    both = {role: list(sources) for role, sources in both.items()}
    assert "data.allowOverlap: true" in preview(True, task=task, data=both)
    assert preview(task=task, data=both | {"allowOverlap": True})["kept"]


def evaluation(result):
    return json.loads((result.folder / "evaluation.json").read_text())


HELD_OUT = {"validation": [{"source": "pvc://data/validation.jsonl"}]}


@pytest.mark.slow
def test_a_runs_interval_is_that_of_plain_transformers_row_by_row_and_is_told_everywhere(train, data):
    result, rows = train(ranks=2, data=HELD_OUT, training={"maxSteps": 8}), read_rows(data / "validation.jsonl")
    sums, counts = [], None
    for model, tokenizer in map(reference.load, (data / "llama", result.folder / "model")):
        examples = [reference.labelled(tokenizer, row) for row in rows]
        counts = np.array([int((labels[0, 1:] != -100).sum()) for _, labels in examples])
        sums.append(counts * [reference.mean_loss(model, [each]).item() for each in examples])
    gains = sums[1] - sums[0]
    without = (gains.sum() - gains) / (counts.sum() - counts)
    reach, mean = 2.571 * (5 * without.var()) ** 0.5, gains.sum() / counts.sum()
    found, status = evaluation(result), result.report.evaluation
    assert found["change"]["loss"] == pytest.approx({"rows": 6, "low": mean - reach, "high": mean + reach}, abs=1e-3)
    assert (found["verdict"], status.verdict, status.change["loss"].rows) == ("better", "better", 6)
    interval = f"{mean - reach:+.3g} to {mean + reach:+.3g}, 6 rows"
    texts = [status.summary, str(compare([str(result.folder)], {})[1])]
    texts += [(result.folder / name).read_text() for name in ("report.html", "model/README.md")]
    assert [interval in text for text in texts] == [True] * 4


@pytest.mark.slow
def test_before_training_a_pair_is_a_tie_and_a_new_classifier_guesses_the_commonest_class(train, tmp_path):
    pairs = train(**merged(PREFERENCE, {"data": {"validationFraction": 0.4}}))
    assert (evaluation(pairs)["before"]["rewardAccuracy"], pairs.column("rewardAccuracy")[0]) == (0.5, 0.5)
    rows = [{"text": f"Row {number}", "label": "common" if number % 5 else "rare"} for number in range(80)]
    sources = {
        role: [{"source": write_rows(tmp_path / f"{role}.jsonl", own)}]
        for role, own in (("train", rows[:40]), ("validation", rows[40:]))
    }
    found = evaluation(train(**merged(CLASSIFY, {"data": sources})))
    assert (found["before"]["accuracy"], found["verdict"] == "better") == (0.8, False)


@pytest.mark.slow
def test_compare_stars_only_a_run_that_is_surely_best_on_the_same_rows(train):
    def best(*changes):
        return compare([str(train(**each).folder) for each in changes], {})[0]

    long, short = ({"ranks": 2, "data": HELD_OUT, "training": {"maxSteps": steps}} for steps in (8, 1))
    assert best(short, long)["best"] == {"loss": str(train(**long).folder)}
    assert best(long, long | {"ranks": 1})["best"] == {}
    seeds = best(
        *({"data": {"validationFraction": 0.2}, "training": {"seed": seed, "maxSteps": 4 * seed}} for seed in (1, 2))
    )
    assert (seeds["best"], "not comparable" in seeds["warnings"][0]) == ({}, True)
