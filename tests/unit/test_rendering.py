import json
import re
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import job
from trainmaster.api.job import Metadata
from trainmaster.api.report import ASSIGNMENT_VARIABLE
from trainmaster.api.status import PodIdentity, Status
from trainmaster.api.units import amount
from trainmaster.logs.reader_pod import reader_pod
from trainmaster.planning.environment import tuning_variables
from trainmaster.planning.plan import Planner
from trainmaster.reconcile.admission import admit_job
from trainmaster.reconcile.attempts import new_attempt
from trainmaster.reconcile.model import Cluster
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.launchers import node_rank
from trainmaster.rendering.names import attempt_labels, child_name
from trainmaster.rendering.pod import TrainerImage, pod_template

H100 = {"resources": {"gpu": {"type": "h100-sxm", "perNode": 8}}}


def first_attempt(job, launcher="job"):
    cluster = Cluster(frozenset({"job", launcher}))
    plan = admit_job(job, cluster, Status()).plan
    return job, Status(plan=plan, attempts=[new_attempt(job, Status(), cluster, datetime.min)]), TrainerImage("image")


def pod(**changes):
    return pod_template(*first_attempt(job(**changes)))["spec"]


def variables(spec):
    return {variable["name"]: variable.get("value") for variable in spec["containers"][0]["env"]}


@given(st.from_regex(r"[a-z0-9]([a-z0-9.-]{0,100}[a-z0-9])?", fullmatch=True), st.integers(1, 10**6))
def test_any_job_name_gives_valid_pod_names_and_labels(name, attempt):
    metadata = Metadata.model_construct(name=name, uid="u")
    assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", f"{child_name(metadata, attempt)}-worker-4094")
    assert all(re.fullmatch(r"\w([\w.-]{0,61}\w)?", value) for value in attempt_labels(metadata, attempt).values())


def test_a_recreated_job_gets_other_names():
    assert child_name(Metadata(name="a", uid="1"), 1) != child_name(Metadata(name="a", uid="2"), 1)


def test_a_gpu_type_becomes_affinity_toleration_and_limit():
    spec = pod(**H100)
    terms = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert terms[0]["matchExpressions"] == [
        {"key": "nvidia.com/gpu.product", "operator": "In", "values": ["NVIDIA-H100-80GB-HBM3"]}
    ]
    assert spec["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert spec["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 8
    assert variables(spec)["NCCL_NVLS_ENABLE"] == "0"


def test_a_users_affinity_narrows_the_choice_of_nodes_and_never_widens_it():
    zone = {"key": "zone", "operator": "In", "values": ["a"]}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    theirs = {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}}}}
    terms = pod(**H100, podTemplate={"spec": theirs})["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"]
    assert [(term["matchExpressions"][0], len(term["matchExpressions"])) for term in terms] == [(zone, 2), (zone, 2)]


def test_the_pod_template_merges_but_cannot_undo_what_the_operator_relies_on():
    theirs = {
        "metadata": {"labels": {"team": "a", "trainmaster.dev/attempt": "7"}},
        "spec": {
            "restartPolicy": "Always",
            "tolerations": [{"key": "spot"}],
            "volumes": [{"name": "scratch", "hostPath": {"path": "/nvme"}}],
            "containers": [{"name": "pytorch", "workingDir": "/w"}],
        },
    }
    template = pod_template(
        *first_attempt(job(**H100, podTemplate=theirs, env=[{"name": "NCCL_DEBUG", "value": "INFO"}]))
    )
    spec, labels = template["spec"], template["metadata"]["labels"]
    assert (labels["team"], labels["trainmaster.dev/attempt"], spec["restartPolicy"]) == ("a", "1", "Never")
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert theirs["spec"]["volumes"][0] in spec["volumes"]
    assert [(container["image"], container["workingDir"]) for container in spec["containers"]] == [("image", "/w")]
    assert variables(spec)["NCCL_DEBUG"] == "INFO"


def test_the_assignment_holds_no_secret_and_nothing_for_the_kubelet_to_expand():
    source = "pvc://data/$(HF_TOKEN).jsonl"
    text = variables(pod(data={"train": [{"source": source}]}, env=[{"name": "HF_TOKEN", "value": "hunter2"}]))[
        ASSIGNMENT_VARIABLE
    ]
    assert "$" not in text
    assert "hunter2" not in text
    assert json.loads(text)["spec"]["data"]["train"][0]["source"] == source


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_pytorchjob_is_one_set_of_workers_that_know_their_ranks(nodes):
    (child,) = render_attempt(*first_attempt(job(resources={"nodes": nodes}), "pytorchjob"))
    ((role, replica),) = child["spec"]["pytorchReplicaSpecs"].items()
    assert (role, replica["replicas"], "restartPolicy" in replica["template"]["spec"]) == ("Worker", nodes, False)
    assert variables(replica["template"]["spec"])["MASTER_ADDR"] == child["metadata"]["name"] + "-worker-0"
    assert node_rank({"labels": {"training.kubeflow.org/replica-index": "2"}}) == 2


@pytest.mark.parametrize("launcher", ["job", "pytorchjob"])
def test_children_inherit_the_queue_label_and_no_gitops_label(launcher):
    parent = job()
    parent.metadata.labels = {"app.kubernetes.io/instance": "argo", "kueue.x-k8s.io/queue-name": "research"}
    objects = render_attempt(*first_attempt(parent, launcher))
    assert "argo" not in json.dumps(objects)
    assert objects[-1]["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "research"


def test_the_plan_gives_requests_and_a_stated_value_wins():
    planned = pod(**H100, model={"preset": "llama3-8b"})["containers"][0]["resources"]
    assert (planned["requests"]["cpu"], "memory" in planned["limits"]) == (8, False)
    assert 100e9 < amount(planned["requests"]["memory"]) < 200e9, "a checkpoint passes through host memory"
    resources = H100["resources"] | {"cpu": 3, "memory": "500Gi"}
    stated = pod(resources=resources, model={"preset": "llama3-8b"})["containers"][0]["resources"]
    assert stated["requests"] == {"cpu": 3, "memory": "500Gi", "nvidia.com/gpu": 8}


@pytest.mark.parametrize(("parallelism", "connections"), [({"engine": "megatron", "tensor": 2}, "1"), ({}, None)])
def test_a_pod_gets_a_layouts_variables_only_if_the_trainer_cannot_choose_another(parallelism, connections):
    spec = job(resources={"gpu": {"perNode": 2}}, parallelism=parallelism).spec
    variables = tuning_variables(spec, Planner.of(spec).verdict().plan)
    assert variables.get("CUDA_DEVICE_MAX_CONNECTIONS") == connections
    assert "TORCH_NCCL_AVOID_RECORD_STREAMS" not in variables


def test_the_pod_that_reads_logs_opts_out_of_every_mesh():
    """A proxy would keep it from ever ending."""
    metadata = reader_pod(job(), PodIdentity(image="trainer"), "pvc://models/demo", 0, 1)["metadata"]
    labels, annotations = metadata["labels"], metadata["annotations"]
    assert (labels["sidecar.istio.io/inject"], labels["kuma.io/sidecar-injection"]) == ("false", "disabled")
    assert annotations == {"linkerd.io/inject": "disabled", "consul.hashicorp.com/connect-inject": "false"}
