"""job://NAME."""

import json

import pytest

from tests.support.jobs import job, merged
from tests.unit.simulation import SHARED, Simulation
from trainmaster.api.reasons import Failure
from trainmaster.api.report import Commits, SweepStatus
from trainmaster.api.status import Status
from trainmaster.local.pipeline import in_order
from trainmaster.reconcile.model import OtherJob
from trainmaster.reconcile.sources import resolve
from trainmaster.rendering.variables import assignment_of

AFTER = {"model": {"source": "job://sft"}}
EVALUATE = AFTER | {"task": "evaluate", "data": {"train": None, "validation": [{"source": "pvc://data/v.jsonl"}]}}


def other(phase="Succeeded", digest="one", status=None, **changes):
    known = {"phase": phase, "observed_generation": 1, "commits": Commits(model=digest, adapter=digest)}
    return OtherJob(
        job("sft", **{"output": {"location": "pvc://first/sft"}} | changes), Status(**known | (status or {}))
    )


def after(source, **changes):
    sim = Simulation(**changes or AFTER)
    sim.cluster.claims["first"], sim.others = SHARED, {"sft": source} if source else {}
    return sim.settle()


def test_it_follows_its_source_without_a_pod_or_a_timer_and_then_pins_it():
    sim = after(None)
    for phase, state in (("Running", "WaitingForJob"), ("Failed", "SourceFailed"), ("Restarting", "WaitingForJob")):
        assert sim.status.reason in ("JobNotFound", "WaitingForJob", "SourceFailed")
        sim.others = {"sft": other(phase)}
        before = sim.settle().settle(60).status
        assert (before.reason, sim.children, sim.settle(60).status, sim.decide().wake_at) == (state, [], before, None)
    assert [each.type for each in sim.status.conditions if each.status == "True"] == ["Reconciling"]
    sim.others = {"sft": other()}
    assert sim.start().decide().job.spec.claims() == ["models", "first", "data"]
    for later in ({"sft": other("Running")}, {"sft": other(digest="two")}, {}):
        sim.others = later
        assert (sim.settle().reasons, assignment_of(sim.job, sim.status, {}).commits) == (
            [None],
            {"pvc://first/sft/model": "one"},
        )
    assert [each.reason for each in sim.events].count("SourceRetrained") == 1
    sim.others = {"sft": other(digest="two")}
    assert sim.edit(output={"location": "pvc://models/new"}).status.sources[0].commits == {
        "pvc://first/sft/model": "two"
    }


def test_a_result_of_an_older_spec_is_not_taken():
    assert after(OtherJob(other().job, other().status, generation=2)).state == ("Pending", "WaitingForJob")


def test_an_edit_to_a_source_that_is_not_ready_stops_nothing():
    sim = Simulation().start().edit(**AFTER, output={"location": "pvc://models/new"})
    assert (sim.status.phase, sim.status.refused_edit.reason) == ("Running", "JobNotFound")
    sim.cluster.claims["first"], sim.others = SHARED, {"sft": other()}
    assert (sim.settle().reasons, sim.status.refused_edit) == (["SpecChanged"], None)


@pytest.mark.parametrize(
    ("source", "changes", "reason", "words"),
    [
        ({"model": {"source": "job://demo"}}, {}, "CircularSource", "demo -> sft -> demo"),
        ({"model": {"preset": "llama3-70b"}}, {"resources": {"gpu": {"type": "l4"}}}, "DoesNotFit", "fit"),
        ({"lora": {}}, {}, "InvalidSpec", "lora.merge"),
        ({"task": "classify"}, {}, "InvalidSpec", "classifier"),
        ({}, {"lora": {"from": "job://sft"}}, "InvalidSpec", "no adapter"),
    ],
)
def test_what_can_be_checked_is_checked_while_the_source_runs(source, changes, reason, words):
    sim = after(other("Running", **source), **AFTER | changes)
    assert (sim.state, words in sim.status.message, sim.settle(60).status) == (("Failed", reason), True, sim.status)
    sim.others = {"sft": other("Running", lora={"merge": True}, model={"preset": "gpt-124m"})}
    assert sim.settle().state == ("Pending", "WaitingForJob")


def test_an_adapter_brings_its_base_and_a_sweep_its_winner():
    sweep = {"sweep": {"parameters": {"lora.quantize": [None, "nf4"]}}, "data": {"validationFraction": 0.1}}
    won = {"sweep": SweepStatus(trials=2, left=1, best=1), "commits": Commits(adapter="one", base="abc")}
    source = other(status=won, model={"source": "hf://org/base", "addTokens": ["<x>"]}, lora={}, **sweep)
    spec = resolve(job(**EVALUATE), Status(), {"sft": source}).job.spec.stated()
    assert spec["model"] == {"source": "hf://org/base", "revision": "abc", "addTokens": ["<x>"], "config": {}}
    assert spec["lora"] == {"from": "pvc://first/sft/adapter", "quantize": "nf4"}
    taught = after(other(lora={}), task="distill", distillation={"teacher": {"source": "job://sft"}}).decide().job.spec
    assert taught.distillation.teacher.stated() == {"source": "pvc://data/llama", "adapter": "pvc://first/sft/adapter"}


def test_credentials_and_volumes_follow_but_no_secret_reaches_status():
    env = [{"name": "AWS_ENDPOINT_URL", "value": "http://s3"}, {"name": "AWS_SECRET_ACCESS_KEY", "value": "hunter2"}]
    access = {
        "env": env,
        "envFrom": [{"secretRef": {"name": "s3"}}],
        "podTemplate": {"spec": {"serviceAccountName": "a"}},
    }
    sim = after(other(output={"location": "s3://bucket/sft"}, **access))
    spec = sim.decide().job.spec.stated()
    assert {key: spec[key] for key in access} == access | {"env": env[:1]}
    assert "hunter2" not in json.dumps(sim.status.to_json())
    assert not after(other(**access)).decide().job.spec.env_from, "a claim needs none"
    pod = {"containers": [{"name": "pytorch", "volumeMounts": [{"name": "v", "mountPath": "/mnt"}]}]}
    pod["volumes"] = [{"name": "v", "nfs": {"server": "files", "path": "/"}}]
    followed = (
        after(other(output={"location": "/mnt/sft"}, podTemplate={"spec": pod})).decide().job.spec.pod_template.spec
    )
    assert followed == json.loads(json.dumps(pod).replace('"v"', '"from-v"'))


def test_azures_account_and_identity_follow():
    env = [
        {"name": "AZURE_STORAGE_ACCOUNT_NAME", "value": "a"},
        {"name": "AZURE_STORAGE_SAS_TOKEN", "value": "hunter2"},
    ]
    identity = {"metadata": {"labels": {"azure.workload.identity/use": "true"}}, "spec": {"serviceAccountName": "a"}}
    template = merged(identity, {"metadata": {"labels": {"team": "red"}}})
    sim = after(other(output={"location": "az://models/sft"}, env=env, podTemplate=template))
    spec = sim.decide().job.spec.stated()
    assert (spec["model"]["source"], spec["env"], spec["podTemplate"]) == ("az://models/sft/model", env[:1], identity)
    assert "hunter2" not in json.dumps(sim.status.to_json())
    assert "podTemplate" not in after(other(env=env, podTemplate=template)).decide().job.spec.stated()


@pytest.mark.parametrize("value", ["/keys/key.json", '{"private_key": "hunter2"}'])
def test_googles_key_follows_as_a_mounted_file_only(value):
    env = [{"name": "GOOGLE_APPLICATION_CREDENTIALS", "value": value}]
    pod = {"containers": [{"name": "pytorch", "volumeMounts": [{"name": "v", "mountPath": "/keys"}]}]}
    pod |= {"volumes": [{"name": "v", "secret": {"secretName": "key"}}], "serviceAccountName": "a"}
    sim = after(other(output={"location": "gs://models/sft"}, env=env, podTemplate={"spec": pod}))
    spec = sim.decide().job.spec.stated()
    whole = (env, json.loads(json.dumps(pod).replace('"v"', '"from-v"')))
    expected = whole if value.startswith("/") else (None, {"serviceAccountName": "a"})
    assert (spec.get("env"), spec["podTemplate"]["spec"]) == expected
    assert "hunter2" not in json.dumps(sim.status.to_json())


def test_a_files_jobs_are_put_in_order():
    def named(name, source):
        return job(name, model={"source": source}, output={"location": name})

    jobs = [named("c", "job://b"), named("b", "job://a"), named("a", "base")]
    assert [[each.metadata.name for each in in_order(jobs, only)] for only in (None, "b")] == [list("abc"), list("ab")]
    for wrong, words in ((jobs[:2], "not in this file"), ([*jobs[:2], named("a", "job://c")], "wait for each other")):
        with pytest.raises(Failure, match=words):
            in_order(wrong)
