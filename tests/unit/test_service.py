import asyncio
import json
import re
from dataclasses import replace
from datetime import timedelta

import jsonschema
import pytest
from lupa.lua51 import LuaRuntime

from tests.support.jobs import job, manifest
from tests.support.paths import ROOT
from tests.unit.simulation import Simulation
from tests.unit.test_reconciler import at_step
from trainmaster import kube
from trainmaster.api.inputs import Data, DataSource, Model
from trainmaster.api.manifest import load_jobs
from trainmaster.api.reasons import Reason
from trainmaster.api.recipe import Output, Training
from trainmaster.api.spec import Spec
from trainmaster.cli.watching import loss_curve
from trainmaster.client import InvalidManifest, build_job
from trainmaster.controller import lease
from trainmaster.controller.metrics import job_values
from trainmaster.controller.watch_health import WatchHealth
from trainmaster.reconcile.policy import Policy

STRICT = Policy(("team/*",), ("default",), ("persistentVolumeClaim", "image"))


@pytest.mark.parametrize(
    ("pod", "allowed"),
    [
        ({}, True),
        ({"initContainers": [{"name": "a", "image": "team/a:1"}], "serviceAccountName": "default"}, True),
        ({"initContainers": [{"name": "a", "image": "other/a"}]}, False),
        ({"containers": [{"name": "pytorch", "image": "other/a"}]}, False),
        ({"serviceAccount": "admin"}, False),
        ({"volumes": [{"name": "scratch", "hostPath": {"path": "/"}}]}, False),
        ({"volumes": [{"name": "a", "image": {"reference": "other/a"}}]}, False),
    ],
)
def test_allow_lists_reach_every_place_that_names_something(pod, allowed):
    sim = Simulation(podTemplate={"spec": pod})
    sim.cluster = replace(sim.cluster, policy=STRICT)
    assert sim.settle().status.reason == ("WaitingForPods" if allowed else "NotAllowed")


@pytest.mark.parametrize(
    ("history", "argo", "flux"),
    [
        (lambda sim: sim.settle(), "Progressing", "Reconciling"),
        (lambda sim: sim.start(), "Healthy", "Ready"),
        (lambda sim: sim.start().end(0, reason="Crashed").settle(), "Progressing", "Reconciling"),
        (lambda sim: sim.start().end(0, reason="BadData").settle(), "Degraded", "Stalled"),
        (lambda sim: sim.start().end(0, reason="Completed").settle(), "Healthy", "Ready"),
        (lambda sim: sim.edit(runPolicy={"suspend": True}), "Suspended", "Ready"),
        (lambda sim: sim.start().edit(parallelism={"tensor": 3}), "Degraded", "Stalled"),
    ],
)
def test_argo_cd_and_flux_read_each_phase(history, argo, flux):
    status, lua = history(Simulation()).status, LuaRuntime()

    def health(generation, stored):
        lua.globals().obj = lua.table_from({"metadata": {"generation": generation}} | stored, recursive=True)
        return lua.execute((ROOT / "gitops/argocd-health.lua").read_text()).status

    assert health(status.observed_generation, {"status": status.to_json()}) == argo
    assert health(status.observed_generation + 1, {"status": status.to_json()}) == health(1, {}) == "Progressing"
    assert [each.type for each in status.conditions if each.status == "True" and each.type != "Succeeded"] == [flux]


def test_the_editors_schema_takes_the_examples_and_refuses_a_misspelt_field():
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "schemas/trainingjob.json").read_text()))
    for each in (each for file in ROOT.glob("examples/**/*.yaml") for each in load_jobs(file)):
        validator.validate(each.stated())
    assert not validator.is_valid(manifest(training={"maxStep": 5}))


def test_a_job_is_built_from_typed_sections_or_from_a_dict():
    typed = Spec(
        task="sft",
        model=Model(source="pvc://data/llama"),
        data=Data(train=[DataSource(source="pvc://data/train.jsonl")]),
        training=Training(max_steps=5),
        output=Output(location="pvc://models/demo"),
    )
    assert build_job("demo", typed).spec.stated() == job(training={"maxSteps": 5}).spec.stated()
    with pytest.raises(InvalidManifest, match=r"spec\.training\.max_steps: unknown field"):
        build_job("demo", manifest(training={"max_steps": 5})["spec"])


def test_the_metrics_that_move_with_the_clock():
    sim = Simulation(resources={"gpu": {"perNode": 2}}).start()
    sim.report = at_step(3)
    sim.report.checkpoints.latest.saved_at = sim.now + timedelta(seconds=70)
    values = job_values(sim.settle(100).status, sim.now)
    assert (values["gpus"], values["gpu_seconds"], values["checkpoint_age_seconds"]) == (4, 400, 30)
    values = job_values(sim.end(0, 1, reason="Completed").settle().status, sim.now + timedelta(hours=1))
    assert (values["gpus"], values["gpu_seconds"], "checkpoint_age_seconds" in values) == (0, 400, False)


def test_the_loss_curve_falls_with_the_loss():
    top, *_, bottom, caption = loss_curve({step: 1 / step for step in range(1, 300)})
    assert (top.count("█"), len(bottom), caption.strip()) == (1, 69, "loss, steps 1 to 299")


class Store:
    """The API server's part in a lease and in a list."""

    def __init__(self):
        self.objects, self.version, self.error = {}, 0, None

    def get(self, resource, namespace, name):
        if self.error:
            raise self.error
        return self.objects.get(name)

    def create(self, resource, body):
        self.objects[body["metadata"]["name"]] = body
        return body

    replace = create

    def newest_version(self, *_, **__):
        return self.get(None, None, None) or self.version


def test_the_probe_fails_for_a_deaf_watch_or_a_dead_token_and_not_for_an_absent_server():
    store = Store()
    watch_health = WatchHealth(store, {kube.PODS: ""}, ())
    store.version = 5
    assert watch_health.check() is None, "the watch has until the next check"
    assert "missed changes" in watch_health.check()
    watch_health.note(kube.PODS, {"metadata": {"resourceVersion": "5"}})
    assert watch_health.check() is None
    for status, healthy in ((503, True), (401, False)):
        store.error = kube.ApiError(status, "no")
        assert (watch_health.check() is None) == healthy


def test_two_operators_never_hold_the_lease_at_once(monkeypatch):
    store, clock = Store(), [100.0]
    monkeypatch.setattr(lease, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def operator(name):
        monkeypatch.setenv("POD_NAME", name)
        store.objects[name] = {"status": {}}
        return lease.Lease(store, "ns/lock")

    def asks(each):
        return asyncio.run(each._ask(may_take=True))

    old, new, third = operator("old"), operator("new"), operator("third")
    assert (asks(old), asks(new), old.is_held()) == (True, False, True)
    del store.objects["old"]  # on a node that is cut off, where it lives on
    holders = []
    for _ in range(20):
        asks(new)
        holders.append(old.is_held() + 2 * new.is_held())
        clock[0] += 1
    assert (holders[0], holders[-1], 3 in holders) == (1, 2, False)
    new.release()
    assert (asks(third), third.is_held(), new.is_held()) == (True, True, False)


def test_every_reason_is_in_the_docs():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/failures.md").read_text()))
    assert {reason.value for reason in Reason} <= listed
