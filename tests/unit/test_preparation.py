"""When the operator prepares a job, with what pod, and how it accounts for the GPUs' time."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML
from typer.testing import CliRunner

from tests.cluster.harness.kueue_controller import flavor_matches
from tests.support.jobs import merged
from tests.support.paths import ROOT
from tests.unit.simulation import SHARED, Simulation
from trainmaster.api.report import Report
from trainmaster.api.site import ClusterDefaults
from trainmaster.cli.main import app
from trainmaster.controller import kueue_reader
from trainmaster.controller.metrics import job_values
from trainmaster.reconcile.accounts import STAGES, gpu_seconds_by_stage
from trainmaster.reconcile.model import Cluster, Obstacle
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.pod import TrainerImage

ONCE = ("ReadWriteOnce",)
ON_GPUS = {
    "resources": {"nodes": 1, "gpu": {"type": "h100-sxm", "perNode": 8}, "extra": {"rdma/ib": 1}},
    "runPolicy": {"prepare": "auto"},
}


def simulation(modes=None, namespace=None, **changes):
    claims = {"data": SHARED, "models": SHARED, "rows": SHARED} | (modes or {})
    return Simulation(
        Cluster(claims=claims, namespace=Namespace(access_modes=claims, **(namespace or {}))),
        **merged(ON_GPUS, changes),
    )


def child_of(sim):
    return render_attempt(sim.job, sim.status, TrainerImage(), sim.cluster.namespace)[-1]


def trainer_of(sim):
    return child_of(sim)["spec"]["template"]["spec"]["containers"][0]


def cache_mount(trainer):
    (mount,) = (each for each in trainer["volumeMounts"] if each["name"] == "model-cache")
    return mount


def prepared(sim):
    plan = sim.start().status.plan.model_copy(update={"host_memory": "77Gi", "variables": {"A": "1"}, "checked": True})
    return sim.end(0, reason="Prepared", code=0, report=Report(plan=plan)).settle()


def test_a_small_pod_in_the_same_queue_goes_first_and_its_plan_sizes_the_training_pods():
    sim = simulation(
        {"hub": SHARED}, namespace={"site": ClusterDefaults(tolerations=[{"key": "sku"}]), "model_cache": "hub"}
    )
    sim.job.metadata.labels = {"kueue.x-k8s.io/queue-name": "q", "kueue.x-k8s.io/max-exec-time-seconds": "9"}
    sim.start().report = Report(stage="PreparingData", rows_read=12_000)
    assert (sim.settle(500).state, sim.status.attempts) == (("Starting", "Preparing"), [])
    assert "12,000 rows" in sim.status.message
    assert job_values(sim.status, sim.now)["gpus"] == 0
    child, trainer = child_of(sim), trainer_of(sim)
    assert [key for key in child["metadata"]["labels"] if "kueue" in key] == ["kueue.x-k8s.io/queue-name"]
    assert trainer["resources"] == {"requests": {"cpu": "250m", "memory": "1024Mi"}, "limits": {}}
    pod = child["spec"]["template"]["spec"]
    assert ("required" in str(pod["affinity"]), pod["tolerations"][-1]) == (False, {"key": "sku"})
    assert cache_mount(trainer) == {
        "name": "model-cache",
        "mountPath": "/model-cache",
        "subPath": "team",
        "readOnly": False,
    }

    trainer = trainer_of(prepared(sim))
    assert (sim.reasons, sim.status.restarts, sim.status.active_seconds, sim.status.plan.checked) == (
        [None],
        0,
        0,
        True,
    )
    assert (trainer["resources"]["requests"]["memory"], cache_mount(trainer)["readOnly"]) == ("78848Mi", True)
    assert {"name": "A", "value": "1"} in trainer["env"]


@pytest.mark.parametrize(
    ("edit", "again"),
    [
        ({}, False),
        ({"training": {"maxSteps": 9}, "optimizer": {"learningRate": 0.1}, "env": [{"name": "A"}]}, False),
        ({"training": {"sequenceLength": 99}}, True),
        ({"data": {"train": [{"source": "pvc://data/other.jsonl"}]}}, True),
    ],
)
def test_it_is_repeated_only_for_other_inputs(edit, again):
    sim = prepared(simulation()).start().change_spec(**edit).end(0, reason="Crashed").settle()
    assert (sim.status.preparation.number, sim.status.plan.host_memory == "77Gi") == (1 + again, not again)
    at_work = simulation().start().edit(**edit)
    assert (at_work.status.preparation.reason is not None) == again


def test_its_failure_is_the_jobs_and_an_edit_tries_again():
    sim = simulation().start().end(0, reason="BadData").settle()
    assert (sim.state, sim.status.attempts, len(sim.children)) == (("Failed", "BadData"), [], 1)
    assert prepared(sim.edit(runPolicy={"backoffLimit": 1})).reasons == [None]


def test_an_edit_of_a_finished_job_is_prepared_again_since_it_may_leave_nothing_to_train():
    sim = prepared(simulation()).start().end(0, reason="Completed").settle().edit(optimizer={"learningRate": 0.5})
    assert (sim.status.preparation.number, sim.reasons) == (2, ["Completed"])
    assert prepared(sim).reasons == ["Completed", None]


ROWS = {"data": {"train": [{"source": "pvc://rows/a.jsonl"}]}}


def with_trainer(**fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "pytorch"} | fields]}}}


ON_THE_NODE = merged(
    with_trainer(volumeMounts=[{"name": "nvme", "mountPath": "/nvme"}]),
    {
        "data": {"train": [{"source": "/nvme/a.jsonl"}]},
        "podTemplate": {"spec": {"volumes": [{"name": "nvme", "hostPath": {"path": "/n"}}]}},
    },
)


@pytest.mark.parametrize(
    ("modes", "changes", "reach", "claims", "words"),
    [
        ({}, ROWS, {"data": True, "output": True}, {"data", "models", "rows"}, ""),
        ({"models": ONCE}, ROWS, {"data": True, "output": False}, {"data", "rows"}, "claim models"),
        ({"rows": ("ReadWriteOncePod",)}, ROWS, {"data": False, "output": False}, {"data", "models"}, "claim rows"),
        ({}, ON_THE_NODE, {"data": False, "output": False}, {"data", "models"}, "volume nvme"),
        ({"data": ONCE}, ROWS, None, None, "claim data"),
        ({"data": ONCE}, {"runPolicy": {"prepare": "always"}}, {"data": True, "output": True}, {"data", "models"}, ""),
        ({}, with_trainer(command=["sleep"]), None, None, "another command"),
        ({}, {"resources": {"gpu": None}}, None, None, ""),
        ({}, {"runPolicy": {"prepare": "never"}}, None, None, ""),
    ],
)
def test_auto_takes_no_volume_away_from_the_gpus_and_says_what_it_left_out(modes, changes, reach, claims, words):
    sim = simulation(modes, **changes).settle()
    assert (sim.status.preparation and sim.status.preparation.reach.to_json()) == reach
    assert words in sim.status.not_prepared if words else sim.status.not_prepared is None
    if reach:
        volumes = child_of(sim)["spec"]["template"]["spec"]["volumes"]
        assert {each["persistentVolumeClaim"]["claimName"] for each in volumes if "emptyDir" not in each} == claims


ZONE, PRODUCT = "topology.kubernetes.io/zone", "nvidia.com/gpu.product"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
IN_A_ZONE = {"key": ZONE, "operator": "In", "values": ["a"]}
NEEDED = {"serviceAccountName": "reader", "priorityClassName": "low", "dnsPolicy": "Default"}
FOR_GPU_NODES = {
    "metadata": {
        "labels": {"azure.workload.identity/use": "true", "scheduling.x-k8s.io/pod-group": "mine"},
        "annotations": {"k8s.v1.cni.cncf.io/networks": "sriov", "gke-gcsfuse/volumes": "true"},
    },
    "spec": NEEDED
    | {
        "runtimeClassName": "nvidia",
        "schedulerName": "volcano",
        "hostNetwork": True,
        "securityContext": {"sysctls": [{"name": "net.core.rmem_max", "value": "1"}]},
        "nodeSelector": {"pool": "h100", "kubernetes.io/arch": "arm64"},
        "affinity": {
            "nodeAffinity": {
                REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [IN_A_ZONE, IN_A_ZONE | {"key": "rack"}]}]}
            },
            "podAffinity": {REQUIRED: [{"topologyKey": "rack"}]},
        },
        "volumes": [{"name": "huge", "emptyDir": {"medium": "HugePages"}}],
        "containers": [{"name": "pytorch", "volumeMounts": [{"name": "huge", "mountPath": "/huge"}]}],
    },
}


def test_it_takes_the_jobs_identity_and_files_and_nothing_that_only_gpu_nodes_have():
    template = child_of(simulation(podTemplate=FOR_GPU_NODES).settle())["spec"]["template"]
    for word in ("sriov", "pod-group", "runtimeClassName", "volcano", "hostNetwork", "sysctls", "pool", "rack", "huge"):
        assert word not in json.dumps(template)
    pod, metadata = template["spec"], template["metadata"]
    assert NEEDED.items() <= pod.items()
    assert (metadata["labels"]["azure.workload.identity/use"], metadata["annotations"]["gke-gcsfuse/volumes"]) == (
        "true",
        "true",
    )
    assert (pod["nodeSelector"], pod["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]) == (
        {"kubernetes.io/arch": "arm64"},
        [{"matchExpressions": [IN_A_ZONE]}],
    )


def test_it_stays_in_a_sandbox_and_follows_a_volume_that_it_was_told_to_mount():
    template = {"spec": {"runtimeClassName": "gvisor", "nodeSelector": {"pool": "h100"}}}
    sim = simulation({"data": ONCE}, podTemplate=template, runPolicy={"prepare": "always"}).settle()
    assert template["spec"].items() <= child_of(sim)["spec"]["template"]["spec"].items()


def test_its_memory_cores_and_nodes_can_be_set_and_that_restarts_no_training():
    def size():
        trainer = trainer_of(sim)
        return trainer["resources"], next(each["value"] for each in trainer["env"] if "CORES" in each["name"])

    site = ClusterDefaults.model_validate({"preparation": {"cpu": 4, "nodeSelector": {"pool": "cpu"}}})
    sim = simulation(namespace={"site": site}).start()
    assert size() == ({"requests": {"cpu": 4, "memory": "4096Mi"}, "limits": {}}, "4")
    assert child_of(sim)["spec"]["template"]["spec"]["nodeSelector"] == {"pool": "cpu"}
    assert "Raise preparation.memory" in sim.end(0, code=137, out_of_memory=True).settle().status.message
    sim.edit(preparation={"memory": "900Gi"}).change_pods(0, obstacle=Obstacle("Unschedulable", "No memory."))
    sim.edit(preparation={"memory": "9Gi", "cpu": "500m"}).settle(200)
    assert size() == ({"requests": {"cpu": "500m", "memory": "9Gi"}, "limits": {"memory": "9Gi"}}, "1")
    assert "9Gi" not in trainer_of(sim)["env"][0]["value"], "an older trainer would refuse the field"
    assert prepared(sim).start().edit(preparation={"memory": "10Gi"}).reasons == [None]


def test_the_size_that_it_finds_the_weights_to_have_is_what_training_asks_for():
    sim = simulation(model={"source": "hf://org/unknown"}).start()
    plan = sim.status.plan.model_copy(update={"download_bytes": 40 * 2**30})
    sim.end(0, reason="Prepared", code=0, report=Report(plan=plan)).settle()
    assert trainer_of(sim)["resources"]["requests"]["ephemeral-storage"] == "41984Mi"


H100 = {PRODUCT: "NVIDIA-H100-80GB-HBM3", ZONE: "a"}
P4 = {"node.kubernetes.io/instance-type": "p4d.24xlarge"}


def in_a_queue(cpu_flavor, namespace=None, **changes):
    flavors = {"p4": {"nodeLabels": P4}, "h100": {"nodeLabels": H100}} | ({"cpu": cpu_flavor} if cpu_flavor else {})
    offers = [
        {
            "name": name,
            "resources": [{"name": "cpu", "nominalQuota": 9}, {"name": "nvidia.com/gpu", "nominalQuota": gpus}],
        }
        for name, gpus in zip(flavors, ("8", "0", "0"), strict=False)  # the second only borrows
    ]
    queue = kueue_reader.queue_of([{"coveredResources": ["cpu", "nvidia.com/gpu"], "flavors": offers}], flavors)
    sim = simulation(namespace={"queue": queue} | (namespace or {}), **changes)
    sim.job.metadata.labels = {"kueue.x-k8s.io/queue-name": "q"}
    return sim.settle()


def flavors_open_to(sim):
    """None outside the queue."""
    child = child_of(sim)
    if "kueue" not in str(child["metadata"]["labels"]) and "suspend" not in child["spec"]:
        return None
    return [labels for labels in (P4, H100, {ZONE: "a"}) if flavor_matches(labels, child["spec"]["template"]["spec"])]


@pytest.mark.parametrize(
    ("cpu_flavor", "changes", "flavors"),
    [
        ({"nodeLabels": {ZONE: "a"}}, {}, [{ZONE: "a"}]),
        (None, {}, None),
        ({"nodeTaints": [{"key": "spot"}]}, {}, None),
        ({"nodeLabels": {ZONE: "b"}}, {"podTemplate": {"spec": {"nodeSelector": {ZONE: "a"}}}}, None),
    ],
)
def test_in_a_queue_it_takes_a_flavor_without_gpus_or_else_stays_outside(cpu_flavor, changes, flavors):
    assert flavors_open_to(in_a_queue(cpu_flavor, **changes)) == flavors


@pytest.mark.parametrize("why", ["required", "held", "no node"])
def test_where_it_cannot_stay_outside_it_asks_for_the_card_that_training_will_use(why):
    sim = in_a_queue(None, {"site": ClusterDefaults(require_queue=why == "required")})
    if why == "held":
        sim.suspend_child().settle()
    elif why == "no node":
        sim.change_pods(0, obstacle=Obstacle("Unschedulable", "No CPU.")).settle(600).settle(200)
    pod = child_of(sim)["spec"]["template"]["spec"]
    assert (sim.status.preparation.queue, sim.status.failures) == ("q", 0)
    assert (flavor_matches(H100, pod), flavor_matches({PRODUCT: "NVIDIA-L4"}, pod)) == (True, False)


def test_render_prints_it_before_the_training_pods():
    def names(*settings):
        printed = CliRunner().invoke(app, ["render", str(ROOT / "examples/llama3-sft.yaml"), *settings]).stdout
        return [(each["kind"], "prepare" in each["metadata"]["name"]) for each in YAML(typ="safe").load_all(printed)]

    assert names() == [("Job", True), ("PyTorchJob", False)]
    assert names("--set", "runPolicy.prepare=never") == [("PyTorchJob", False)]


@given(
    st.lists(
        st.tuples(st.integers(0, 500), st.dictionaries(st.sampled_from([*STAGES, "later"]), st.floats(0, 300))),
        max_size=3,
    )
)
def test_whatever_trainers_report_the_stages_add_up_to_the_time_held(attempts):
    sim = simulation(runPolicy={"prepare": "never"})
    for seconds, reported in attempts:
        sim.start().report = Report(stage="Training", stage_seconds=reported, cost_stage="training")
        stages = gpu_seconds_by_stage(sim.settle(seconds).status, sim.status.live_attempt, sim.now)
        assert (sum(stages.values()), min(stages.values()) >= 0) == (
            job_values(sim.status, sim.now)["gpu_seconds"],
            True,
        )
        assert sim.end(0, reason="Preempted").settle().status.gpu_seconds_by_stage == stages


def test_the_prepared_totals_are_priced_and_follow_an_edit_of_the_length():
    site = ClusterDefaults(prices={"h100-sxm": 2.5}, currency="EUR")
    sim = simulation(namespace={"site": site}, training={"epochs": 1})
    assert sim.start().status.cost.to_json() == {"currency": "EUR", "gpuHour": 2.5}
    totals = {"steps": 4, "examples": 100, "epoch_examples": 100, "tokens": 5000, "tokens_exact": True}
    plan = sim.status.plan.model_copy(update=totals | {"estimated_time": "1h", "gpu_hours": 8.0})
    assert sim.end(0, reason="Prepared", code=0, report=Report(plan=plan)).settle().status.cost.estimated == 20
    sim.edit(training={"epochs": 3}).pods = []
    plan = sim.settle().status.plan
    assert (sim.status.preparation.number, sim.status.cost.estimated) == (1, 60)
    assert (plan.steps, plan.tokens, plan.tokens_exact, plan.estimated_time) == (10, 15_000, False, "3h")


def test_a_sweep_costs_all_its_trials_while_one_of_them_reports():
    sweep = {"parameters": {"optimizer.learningRate": [1e-4, 1e-3]}, "stopEarly": False}
    site = ClusterDefaults(prices={"h100-sxm": 2})
    sim = prepared(simulation(namespace={"site": site}, sweep=sweep, data={"validationFraction": 0.1})).start()
    sim.report = Report(stage="Training", plan=sim.status.plan.model_copy(update={"examples": 9, "gpu_hours": 5.0}))
    assert sim.settle().status.cost.estimated == 20
