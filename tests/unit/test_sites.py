"""What an admin's settings and a namespace's rules do to a job's pods."""

import contextlib
import itertools
import json
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cluster.harness.kueue_controller import flavor_matches
from tests.support.jobs import job, merged
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.reasons import Failure
from trainmaster.api.site import ClusterDefaults, Sites
from trainmaster.api.status import Status
from trainmaster.api.units import amount
from trainmaster.controller import namespace_reader
from trainmaster.controller.namespace_reader import bounds_on, gpus_of_claim
from trainmaster.planning.gpus import CARDS
from trainmaster.reconcile.admission import admit_job
from trainmaster.reconcile.attempts import new_attempt
from trainmaster.reconcile.model import Cluster
from trainmaster.rendering.children import render_attempt
from trainmaster.rendering.namespace import Bounds, Namespace
from trainmaster.rendering.pod import TrainerImage, pod_template
from trainmaster.rendering.preparation_pod import preparation_template

PRODUCT, GKE, KARPENTER = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-",
)


def rendered(site=None, metadata=None, namespace=None, **changes):
    place = Namespace(ClusterDefaults.model_validate(site or {}), **(namespace or {}))
    parent, cluster = job(**changes), Cluster(namespace=place)
    parent = place.site.with_defaults(
        parent.model_copy(update={"metadata": parent.metadata.model_copy(update=metadata)})
    )
    status = Status(plan=admit_job(parent, cluster, Status()).plan)
    status.attempts = [new_attempt(parent, status, cluster, datetime.min)]
    return render_attempt(parent, status, TrainerImage(), place)


def pod(*arguments, **changes):
    return rendered(*arguments, **changes)[-1]["spec"]["template"]["spec"]


def terms(spec):
    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return [
        {each["key"]: each.get("values") for each in term["matchExpressions"]} for term in required["nodeSelectorTerms"]
    ]


@pytest.mark.parametrize("queued", [{"site": {"queue": "q"}}, {"namespace": {"default_queue": "default"}}])
def test_with_no_label_chosen_a_queued_job_matches_its_own_cards_flavors_only(queued):
    for kind, card in ((kind, card) for kind, card in CARDS.items() if card.gke_names):
        spec = pod(**queued, resources={"gpu": {"type": kind}})
        assert not flavor_matches({PRODUCT: "Tesla-V100"}, spec)
        for other in CARDS.values():
            flavors = [{PRODUCT: name} for name in other.products] + [{GKE: name} for name in other.gke_names]
            flavors += [{PRODUCT: one, GKE: two} for one, two in itertools.product(other.products, other.gke_names)]
            assert {flavor_matches(labels, spec) for labels in flavors} == {other is card}


@pytest.mark.parametrize(
    ("site", "term"),
    [
        ({"gpuLabel": PRODUCT}, {PRODUCT: ["NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe"]}),
        ({"gpuLabel": GKE}, {GKE: ["nvidia-a100-80gb"]}),
        ({"gpuLabel": f"{KARPENTER}name"}, {f"{KARPENTER}name": ["a100"], f"{KARPENTER}memory": ["81920"]}),
        ({"gpuLabel": GKE, "cards": {"a100-80gb": {"nodeLabels": {"pool": "big"}}}}, {"pool": ["big"]}),
    ],
)
def test_a_chosen_label_gives_one_term(site, term):
    assert terms(pod(site, resources={"gpu": {"type": "a100-80gb"}})) == [term]


V100 = {"cards": {"v100": {"memory": "31Gi", "nodeLabels": {PRODUCT: "Tesla-V100"}}}}
CLAIM = {"resourceClaims": [{"name": "c", "resourceClaimTemplateName": "one-gpu"}]}
CLAIM["containers"] = [{"name": "pytorch", "resources": {"claims": [{"name": "c"}]}}]


@pytest.mark.parametrize(
    ("changes", "limits", "told"),
    [
        (
            {"resources": {"gpu": {"profile": "v100", "perNode": 2}}},
            {"nvidia.com/gpu": 2},
            {"perNode": 2, "memory": "31Gi"},
        ),
        ({"resources": {"gpu": {"profile": "1g.10gb"}}}, {"nvidia.com/mig-1g.10gb": 1}, {"memory": "9523Mi"}),
        (
            {"resources": {"extra": {"nvidia.com/mig-1g.10gb": 1}}},
            {"nvidia.com/mig-1g.10gb": 1},
            {"perNode": 1, "memory": "9523Mi"},
        ),
        (
            {"resources": {"gpu": {}, "extra": {"nvidia.com/mig-1g.10gb": "1"}}},
            {"nvidia.com/mig-1g.10gb": 1},
            {"memory": "9523Mi"},
        ),
        ({"resources": {"extra": {"nvidia.com/gpu": 4}}}, {"nvidia.com/gpu": 4}, {"perNode": 4}),
        ({"resources": {"extra": {"rdma/ib": 1}}}, {"rdma/ib": 1}, None),
        ({"resources": {"gpu": {"perNode": 8}}, "podTemplate": {"spec": CLAIM}}, {}, {"perNode": 8}),
        ({"podTemplate": {"spec": CLAIM}}, {}, {"perNode": 1}),
    ],
)
def test_each_way_to_ask_for_gpus(changes, limits, told):
    (container,) = pod(V100, **changes)["containers"]
    spec = json.loads(container["env"][0]["value"])["spec"]
    assert (container["resources"]["limits"], spec["resources"].get("gpu")) == (limits, told)


@pytest.mark.parametrize(
    ("site", "changes", "words"),
    [
        (V100, {"resources": {"gpu": {"profile": "v10"}}}, "which has: v100"),
        ({}, {"resources": {"gpu": {"profile": "1g.10gb", "perNode": 2}}}, "one larger slice"),
        ({}, {"resources": {"gpu": {"profile": "1g.10gb"}}, "model": {"preset": "llama3-8b"}}, "does not fit"),
        ({"gpuLabel": GKE}, {"resources": {"gpu": {"type": "l40s"}}}, "no name for l40s"),
        ({"maxGpus": 7}, {"resources": {"nodes": 2, "extra": {"nvidia.com/gpu": 4}}}, "8 GPUs are more than the 7"),
        ({}, {"podTemplate": {"spec": {"resourceClaims": 3}}}, "not shaped like a pod"),
    ],
)
def test_what_is_refused(site, changes, words):
    with pytest.raises(Failure, match=words):
        rendered(site, **changes)


def test_the_admins_pod_template_comes_before_the_jobs_own():
    site = {
        "tolerations": [{"key": "sku"}],
        "podTemplate": {"spec": {"priorityClassName": "a", "runtimeClassName": "b"}},
    }
    spec = pod(site, resources={"gpu": {}}, podTemplate={"spec": {"priorityClassName": "own"}})
    assert (spec["priorityClassName"], spec["runtimeClassName"], spec["tolerations"][1]) == ("own", "b", {"key": "sku"})
    assert "tolerations" not in pod(site)


def test_kueues_labels_and_annotations_go_where_it_reads_them():
    labels = {"kueue.x-k8s.io/max-exec-time-seconds": "60", "kueue.x-k8s.io/queue-name": "own"}
    topology, provisioning = {"kueue.x-k8s.io/podset-required-topology": "rack"}, {"provreq.kueue.x-k8s.io/a": "b"}
    metadata = {"labels": labels, "annotations": topology | provisioning | {"kueue.x-k8s.io/job-min-parallelism": "1"}}
    child = rendered({"queue": "other"}, metadata)[-1]
    assert labels.items() <= child["metadata"]["labels"].items()
    of_pods = {
        key: text for key, text in child["spec"]["template"]["metadata"]["annotations"].items() if "kueue" in key
    }
    assert (child["metadata"]["annotations"], of_pods) == (provisioning, topology)


def test_no_service_mesh_injects_its_proxy_unless_the_job_asks():
    metadata = rendered()[-1]["spec"]["template"]["metadata"]
    annotations, labels = metadata.get("annotations", {}), metadata["labels"]
    assert [annotations.get(key) for key in ("linkerd.io/inject", "consul.hashicorp.com/connect-inject")] == [
        "disabled",
        "false",
    ]
    assert (labels["sidecar.istio.io/inject"], labels["kuma.io/sidecar-injection"]) == ("false", "disabled")
    child = rendered(podTemplate={"metadata": {"annotations": {"linkerd.io/inject": "enabled"}}})[-1]
    assert child["spec"]["template"]["metadata"]["annotations"]["linkerd.io/inject"] == "enabled"


@pytest.mark.parametrize(
    ("kind", "wish", "is_counted"),
    [
        ("ResourceClaimTemplate", {"exactly": {"deviceClassName": "gpu.nvidia.com", "count": 2}}, True),
        ("ResourceClaim", {"exactly": {"deviceClassName": "dra.net"}}, True),
        ("ResourceClaim", {"exactly": {"deviceClassName": "gpu.nvidia.com"}}, False),
        ("ResourceClaimTemplate", {"firstAvailable": [{"deviceClassName": "gpu.nvidia.com"}]}, False),
        ("ResourceClaimTemplate", {"exactly": {"deviceClassName": "gpu.nvidia.com", "allocationMode": "All"}}, False),
        ("ResourceClaimTemplate", {"deviceClassName": "gpu.nvidia.com", "adminAccess": True}, False),
    ],
)
def test_a_queued_job_is_refused_gpus_that_kueue_cannot_count(kind, wish, is_counted):
    claim = {"spec": {"devices": {"requests": [wish]}}}
    found = {"claimed_gpus": {(kind, "c"): gpus_of_claim(claim)}}
    if kind == "ResourceClaimTemplate" and namespace_reader.is_open_ended(claim):
        found["open_ended_claims"] = {(kind, "c")}
    template = {"spec": CLAIM | {"resourceClaims": [{"name": "c", f"r{kind[1:]}Name": "c"}]}}
    assert pod(namespace=found, podTemplate=template)["resourceClaims"]
    with contextlib.nullcontext() if is_counted else pytest.raises(Failure, match="Kueue cannot count"):
        rendered({"queue": "q"}, namespace=found, podTemplate=template)


LLAMA = {"model": {"source": "hf://meta-llama/Llama-3.1-70B"}, "lora": {}, "resources": {"gpu": {"perNode": 8}}}
ON_A_CLAIM = {"spec": {"volumes": [{"name": "scratch", "persistentVolumeClaim": {"claimName": "big"}}]}}
TAUGHT = {"task": "distill", "distillation": {"teacher": {"source": "hf://meta-llama/Llama-3.1-8B"}}}
TO_S3 = {"lora": None, "model": {"source": "hf://meta-llama/Llama-3.1-8B"}, "output": {"location": "s3://b/out"}}


@pytest.mark.parametrize(
    ("changes", "place", "asked"),
    [
        ({}, {}, (133, None)),  # 70.6 billion parameters of two bytes are 131.4 GiB, and 1 GiB is for the rest
        (TAUGHT, {}, (148, None)),  # the teacher has 15 GiB
        (TO_S3, {}, (106, None)),  # 15 GiB of weights, and a checkpoint of 90
        (TO_S3 | {"output": {"location": "gs://b/out"}}, {}, (106, None)),
        (TO_S3 | {"output": {"location": "az://b/out"}}, {}, (106, None)),
        ({}, {"namespace": {"bounds": {"ephemeral-storage": Bounds(default_limit=2**30)}}}, (133, 199.5)),
        ({"resources": {"extra": {"ephemeral-storage": "9Gi"}}}, {}, (9, 9)),
        ({}, {"namespace": {"model_cache": "hub"}}, (None, None)),
        ({"podTemplate": ON_A_CLAIM}, {}, (None, None)),
        ({"env": [{"name": "HF_HOME", "value": "/volumes/models/hub"}]}, {}, (None, None)),
        ({"model": {"source": "pvc://data/llama"}}, {}, (None, None)),
        ({}, {"site": {"queue": "q"}}, (None, None)),  # Kueue would never admit it
    ],
)
def test_a_pod_requests_the_disk_that_its_downloads_and_uploads_fill(changes, place, asked):
    resources = pod(**place, **merged(LLAMA, changes))["containers"][0]["resources"]
    sizes = [resources[kind].get("ephemeral-storage") for kind in ("requests", "limits")]
    assert tuple(size and amount(size) / 2**30 for size in sizes) == asked


@pytest.mark.parametrize(
    ("kind", "scheduler", "key"),
    [
        ("volcano", "volcano", "scheduling.k8s.io/group-name"),
        ("coscheduling", "scheduler-plugins-scheduler", "scheduling.x-k8s.io/pod-group"),
    ],
)
def test_a_gang_is_one_pod_group_that_all_pods_name(kind, scheduler, key):
    group, _, child = rendered({"gangScheduler": kind}, resources={"nodes": 3})
    template = child["spec"]["template"]
    named = (template["metadata"]["labels"] | template["metadata"].get("annotations", {}))[key]
    assert (group["spec"], named, template["spec"]["schedulerName"]) == (
        {"minMember": 3},
        group["metadata"]["name"],
        scheduler,
    )


def test_a_namespaces_settings_replace_the_clusters_and_a_mistake_is_named(tmp_path):
    values = {
        "replicas": 2,
        "jobs": V100 | {"queue": "all", "maxGpus": 8},
        "namespaceJobs": {"a": {"queue": "own", "cards": {"x": {}}}},
    }
    (file := tmp_path / "values.yaml").write_text(json.dumps(values))
    own = Sites.load(file).of("a")
    assert (own.queue, own.max_gpus, list(own.cards), Sites.load(file).of("b").queue) == (
        "own",
        8,
        ["v100", "x"],
        "all",
    )
    file.write_text(json.dumps(merged(values, {"jobs": {"maxGPUs": 1}})))
    with pytest.raises(InvalidManifest, match=r"jobs\.maxGPUs: unknown field"):
        Sites.load(file)


CORES = st.none() | st.sampled_from([0.1, 0.5, 2.0, 7.5, 64.0])


@given(CORES, CORES, CORES, st.none() | st.sampled_from([1.0, 1.1, 4.0]), st.booleans(), st.booleans())
def test_any_bounds_on_cpu_are_met(least, most, default, ratio, needs_limit, on_gpus):
    least = least and min(least, most or least)
    bounds = {"cpu": Bounds(least, most, default, ratio, needs_limit)}
    changes = {"resources": {"gpu": {"perNode": 8}}} if on_gpus else {}
    resources = pod(namespace={"bounds": bounds}, **changes)["containers"][0]["resources"]
    request, limit = amount(resources["requests"]["cpu"]), resources["limits"].get("cpu")
    assert (limit is not None) == bool(most or default or ratio or needs_limit)
    assert (least or 0.1) <= request <= amount(limit or 99) <= min(most or 99, request * ratio + 1e-9 if ratio else 99)
    assert amount(resources["requests"]["memory"]) == (32 if on_gpus else 1) * 2**30


def test_limit_ranges_quotas_and_claims_are_read():
    limits = [{"type": "Container", "max": {"memory": "2Gi"}}, {"type": "Pod", "max": {"memory": "1G"}}]
    limits.append({"type": "PersistentVolumeClaim", "max": {"storage": "1Mi"}})
    quotas = [{"spec": {"hard": {"limits.cpu": "4"}}}, {"spec": {}}]
    found = [bounds_on(name, [{"spec": {"limits": limits}}], quotas) for name in ("cpu", "memory")]
    assert found == [Bounds(needs_limit=True), Bounds(most=1e9)]
    requests = [{"deviceClassName": "gpu.nvidia.com", "count": 2}, {"exactly": {"deviceClassName": "dra.net"}}]
    requests.append({"firstAvailable": [{"deviceClassName": "mig.nvidia.com"}]})
    assert gpus_of_claim({"spec": {"devices": {"requests": requests}}}) == 3


def test_a_workload_identity_reaches_the_pod_that_prepares_and_those_that_train():
    template = {"metadata": {"labels": {"azure.workload.identity/use": "true"}}, "spec": {"serviceAccountName": "a"}}
    parent, cluster = job(**LLAMA, podTemplate=template), Cluster()
    status = Status(plan=admit_job(parent, cluster, Status()).plan)
    status.attempts = [new_attempt(parent, status, cluster, datetime.min)]
    training = pod_template(parent, status, TrainerImage(), cluster.namespace)
    for each in (training, preparation_template(training, parent.spec, None, cluster.namespace, is_queued=False)):
        assert each["metadata"]["labels"]["azure.workload.identity/use"] == "true"
        assert each["spec"]["serviceAccountName"] == "a"
