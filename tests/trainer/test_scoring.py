"""task: evaluate, named sets, the user's scorers and the gate."""

import json

import pytest

from tests.support.jobs import merged, write_rows
from tests.support.marks import in_acceptance
from tests.support.training import CLASSIFY, DISTILL, PREFERENCE, grpo, pretraining, reward

pytestmark = pytest.mark.slow
ANSWERS = {"evaluation": {"generate": {"maxNewTokens": 4}}}


def rows(*sources, **named):
    entries = [{"source": f"pvc://data/{each}"} for each in sources]
    return {"validation": entries + [{"source": f"pvc://data/{each}", "name": name} for name, each in named.items()]}


def scores(result):
    return json.loads((result.folder / "evaluation.json").read_text())


def evaluate(train, data, **changes):
    return train(base={}, task="evaluate", data={"train": None} | data, **changes)


@pytest.mark.parametrize(
    ("job", "file", "ranks"),
    [
        (ANSWERS, "validation.jsonl", 2),
        (PREFERENCE | ANSWERS | {"lora": {"quantize": "nf4"}}, "pairs.jsonl", 1),
        (CLASSIFY | {"model": {"source": "pvc://data/bert"}}, "topics.jsonl", 1),
        in_acceptance(DISTILL, "six.jsonl", 1),
        in_acceptance(grpo(), "six.jsonl", 1),
        in_acceptance(merged(pretraining("bert"), {"data": {"validationFraction": None}}), "text.txt", 1),
    ],
)
def test_it_gives_a_jobs_own_scores(train, job, file, ranks):
    trained = train("trained", **merged(job, {"data": rows(file) | {"allowOverlap": True}}))
    model = {"lora": {"from": trained.report.model}} if "lora" in job else {"model": {"source": trained.report.model}}
    found = scores(evaluate(train, rows(file), ranks=ranks, grpo=job.get("grpo"), **model))
    assert found["after"] == pytest.approx(scores(trained)["after"], rel=1e-4, abs=1e-6)
    assert not found.keys() & {"before", "verdict"}


def test_each_named_set_has_the_scores_that_it_has_alone(train):
    settings = merged(ANSWERS, {"evaluation": {"generate": {"functions": [reward("token_sum")["function"]]}}})
    both = scores(evaluate(train, rows(GSM="validation.jsonl", b="six.jsonl"), **settings))["after"]
    alone = scores(evaluate(train, rows("six.jsonl"), **settings))["after"]
    assert {name: both[f"b/{name}"] for name in ("loss", "f1", "exactMatch", "token_sum")} == pytest.approx(alone)
    assert both["token_sum"] == pytest.approx((both["GSM/token_sum"] + both["b/token_sum"]) / 2)


def test_a_function_gets_the_columns_of_bare_prompts_and_its_fault_ends_the_job(train, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Say {n}", "wanted": "long text " * n} for n in (1, 3)])
    code = "def size(wanted, **_): return [len(wanted[0])]\ndef broken(wanted, **_): return [1 / (30 - len(wanted[0]))]"
    (tmp_path / "checks.py").write_text(code)

    def by(name, **more):
        generate = {"functions": [f"{tmp_path}/checks.py:{name}"], "maxNewTokens": 2}
        return evaluate(train, {"validation": [{"source": file}]}, evaluation={"generate": generate}, **more)

    assert scores(by("size"))["after"] == {"size": 20}
    assert "line 2" in by("broken", expect="FunctionFailed").message


def test_a_model_that_misses_the_gate_is_kept_and_passes_a_lower_one_without_training(train):
    def run(required, **more):
        return train("run", data=rows(held="validation.jsonl"), evaluation={"require": required}, **more)

    failed = run({"held/loss": {"atMost": 0.01}, "maxExpertLoad": {"atLeast": 0}}, expect="EvaluationFailed")
    assert "must be at most 0.01; maxExpertLoad could not be measured" in failed.message
    assert "EvaluationFailed" in (failed.folder / "report.html").read_text()
    written = (failed.folder / "model/model.safetensors").stat().st_mtime_ns
    run({"held/loss": {"better": True, "atMost": 99}})
    assert (failed.folder / "model/model.safetensors").stat().st_mtime_ns == written
