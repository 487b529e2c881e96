"""What a job will take, beside what it then takes."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from tests.support.jobs import manifest, merged, read_rows, write_rows
from tests.support.marks import in_acceptance
from tests.support.training import (
    CHAT_TEMPLATE,
    CLASSIFY,
    EMBED,
    KTO,
    PREFERENCE,
    PRETRAINING,
    grpo,
    on_file,
    pretraining,
)
from trainmaster.api.report import MountedInputs
from trainmaster.cli.main import app
from trainmaster_trainer.run import counting

pytestmark = pytest.mark.slow
EPOCHS = {"training": {"maxSteps": None, "epochs": 2, "globalBatchSize": 5}}
WEIGHTED = [{"source": "pvc://data/six.jsonl", "weight": 2.5}, {"source": "pvc://data/validation.jsonl", "weight": 1}]
ON_A_GPU = {"resources": {"gpu": {"type": "l4"}}}


@pytest.fixture
def command(tmp_path, data, outputs):
    def invoke(verb, *options, **changes):
        (tmp_path / "job.yaml").write_text(json.dumps(manifest(**changes)))
        volumes = [f"--volume=data={data}", f"--volume=models={outputs}"]
        done = CliRunner().invoke(app, [verb, str(tmp_path / "job.yaml"), *volumes, *options], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout) if "json" in options else done.output

    return invoke


@pytest.mark.parametrize(
    "job",
    [
        {"data": on_file("chats.jsonl") | {"chatTemplate": CHAT_TEMPLATE, "validationFraction": 0.8}},
        {"data": {"train": WEIGHTED}},
        in_acceptance({"data": on_file("six.jsonl"), "training": {"epochs": None, "maxSteps": 3}}),
        in_acceptance({"data": {"overlong": "drop"}, "training": {"sequenceLength": 100}}),
        in_acceptance(PREFERENCE),
        in_acceptance(KTO),
        in_acceptance(CLASSIFY),
        in_acceptance(EMBED),
        in_acceptance(merged(PRETRAINING, {"training": {"globalBatchSize": 50}})),
        in_acceptance(pretraining("bert", training={"globalBatchSize": 50})),
    ],
)
def test_steps_and_tokens_are_exact_before_the_first_step(train, command, job):
    job = merged(merged({"training": {"sequenceLength": 256}}, EPOCHS), job)
    planned = command("plan", "--rows", "-o", "json", **job)
    prepared = train("run", base={}, expect="Prepared", preparation=MountedInputs(), **job).report.plan
    run = train("run", base={}, **job)
    taken = (len(run.losses), sum(run.column("tokens")), True)
    assert (planned["steps"], planned["tokens"], planned["tokensExact"]) == taken
    assert [(each.steps, each.tokens, each.tokens_exact) for each in (prepared, run.report.plan)] == [taken] * 2


def test_answers_that_are_yet_to_be_written_are_not_counted(command):
    planned = command("plan", "--rows", "-o", "json", **merged(grpo(), EPOCHS | ON_A_GPU))
    assert (planned["steps"], "tokens" in planned, planned["gpuHours"] > 0) == (3, False, True)


def test_plan_finds_the_prepared_rows_and_follows_their_edits(train, command, data, tmp_path, monkeypatch):
    rows = shutil.copy(data / "six.jsonl", tmp_path / "rows.jsonl")
    job = EPOCHS | ON_A_GPU | {"data": {"train": [{"source": str(rows)}]}}
    assert "not estimated. That needs the rows: add --rows" in command("plan", **job)
    plan = train("demo", base={}, expect="Prepared", preparation=MountedInputs(), **job).report.plan
    with monkeypatch.context() as patch:
        patch.setattr("trainmaster_trainer.tools.local_rows.prepare_here", None)  # nothing is tokenized again
        assert f"3 steps, {plan.tokens:,} tokens" in command("plan", **job)
        assert command("plan", "-o", "json", **job)["gpuHours"] == plan.gpu_hours > 0
    write_rows(rows, read_rows(rows) * 2)
    assert f"5 steps, {2 * plan.tokens:,} tokens" in command("plan", **job)
    rows.unlink()
    assert "Planned without the rows. spec.data.train[0].source" in command("plan", **job)


def test_prices_give_money_and_put_the_cards_in_order(command, tmp_path):
    (values := tmp_path / "values.yaml").write_text("jobs: {currency: EUR, prices: {l4: 900, t4: 1, h200: 30000}}")
    job = ON_A_GPU | {"training": {"epochs": 100_000}}
    planned = command("plan", "--rows", "--suggest", f"--values={values}", "-o", "json", **job)
    assert planned["cost"] == {"currency": "EUR", "gpuHour": 900, "estimated": pytest.approx(900 * planned["gpuHours"])}
    assert [(each["type"], "cost" in each) for each in planned["suggestions"][:4]] == [
        *((kind, True) for kind in ("t4", "l4", "h200")),
        ("a100-40gb", False),
    ]
    assert f"GPU-hours, {planned['cost']['estimated']:,.2f} EUR" in command(
        "plan", "--rows", f"--values={values}", **job
    )


def test_past_the_limit_the_rows_are_sampled_and_the_plan_says_so(command, monkeypatch):
    exact = command("plan", "--rows", "-o", "json")["tokens"]
    monkeypatch.setattr(counting, "_QUICK", 30)
    monkeypatch.setattr("trainmaster_trainer.tools.measure.MOST_COUNTED", 30)
    sampled = command("plan", "--rows", "-o", "json")
    assert (sampled["tokens"], sampled["tokensExact"]) == (pytest.approx(exact, rel=0.05), False)


def count_as_if_many():
    counting._QUICK = 3


def count_nothing():
    counting._QUICK, counting.count_rows = 3, None


def test_a_long_count_is_made_once(train):
    prepared = train("run", hook=count_as_if_many, expect="Prepared", preparation=MountedInputs()).report.plan
    run = train("run", hook=count_nothing)
    assert run.report.plan.tokens == prepared.tokens == sum(run.column("tokens"))
