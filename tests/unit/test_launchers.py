"""The kinds of child, the choice among them, and Kueue's topology annotations."""

import re
from dataclasses import replace

import pytest

from tests.cluster.harness.kueue_controller import pod_sets
from tests.unit.simulation import SHARED, Simulation
from tests.unit.test_resizing import place
from trainmaster import kube as api
from trainmaster.api.site import QUEUE_LABEL, ClusterDefaults
from trainmaster.controller.kueue_reader import queue_of
from trainmaster.controller.observe import read_child
from trainmaster.controller.queue_probe import managed_launcher
from trainmaster.controller.recent import Recent
from trainmaster.reconcile.model import Cluster, Workload
from trainmaster.rendering.children import render_attempt, render_spares
from trainmaster.rendering.launchers import LAUNCHERS, launcher_of
from trainmaster.rendering.launchers.base import PodSet
from trainmaster.rendering.names import UID_LABEL
from trainmaster.rendering.namespace import Namespace, Queue
from trainmaster.rendering.pod import TrainerImage

PODSET = "kueue.x-k8s.io/podset-"
REQUIRED, PREFERRED, ANY = (f"{PODSET}{mode}-topology" for mode in ("required", "preferred", "unconstrained"))
SLICES = {f"{PODSET}slice-required-topology": "rack", f"{PODSET}slice-size": "2"}
ELASTIC = {"nodes": 4, "minNodes": 1, "gpu": {"perNode": 2}}


def simulation(launcher="auto", annotations=None, site=None, queue=None, policy=None, name="demo", **changes):
    """In a queue."""
    claims = {"data": SHARED, "models": SHARED}
    namespace = Namespace(ClusterDefaults.model_validate(site or {}), queue=queue or Queue(), access_modes=claims)
    cluster = Cluster(frozenset(LAUNCHERS), claims, namespace=namespace)
    sim = Simulation(cluster, runPolicy={"launcher": launcher} | (policy or {}), **changes)
    metadata = sim.job.metadata
    metadata.name, metadata.labels, metadata.annotations = name, {QUEUE_LABEL: "q"}, annotations or {}
    return sim


def rendered(sim):
    return render_attempt(sim.settle().job, sim.status, TrainerImage(), sim.cluster.namespace)


def spares(sim):
    return render_spares(sim.job, sim.status, TrainerImage(), sim.cluster.namespace)


def template_of(child):
    ((_, template),) = pod_sets(child)
    return template


def topology_of(child):
    return {key: value for key, value in template_of(child)["metadata"]["annotations"].items() if PODSET in key}


def annotated(annotations):
    return {"podTemplate": {"metadata": {"annotations": annotations}}}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_child_reads_as_it_was_rendered(launcher):
    child = rendered(simulation(launcher))[-1]
    child["metadata"]["uid"] = "uid"
    seen = read_child(child)
    assert (seen.launcher, seen.attempt, seen.suspended, seen.queue, seen.finished_at) == (launcher, 1, True, "q", None)


@pytest.mark.parametrize(
    ("launcher", "condition", "reason", "disrupted"),
    [
        ("job", "FailureTarget", "PodFailurePolicy", True),
        ("job", "Complete", "", False),
        ("pytorchjob", "Succeeded", "", False),
        ("jobset", "Failed", "FailJobSetFailurePolicyAction", True),
        ("jobset", "Failed", "ReachedMaxRestarts", False),
        ("jobset", "Completed", "AllJobsCompleted", False),
    ],
)
def test_how_a_child_ended(launcher, condition, reason, disrupted):
    end = {"type": condition, "status": "True", "reason": reason}
    child = rendered(simulation(launcher))[-1] | {"status": {"conditions": [end | {"type": "Suspended"}, end]}}
    state = LAUNCHERS[launcher].read(child)
    assert (state.end, state.disrupted) == (end, disrupted)


def test_a_jobset_has_names_that_its_webhook_takes_and_a_job_that_is_no_child():
    sim = simulation("jobset", site={"labels": ["team"], "gangScheduler": "volcano"}, name="7." + "b" * 200)
    sim.job.metadata.labels["team"] = "nlp"
    group, child = rendered(sim)
    name, (replicated,) = child["metadata"]["name"], child["spec"]["replicatedJobs"]
    assert re.fullmatch(r"[a-z][-a-z0-9]{62}", f"{name}-{replicated['name']}-0-4095-abcde")
    pod, labels = template_of(child), replicated["template"]["metadata"]["labels"]
    assert {"name": "MASTER_ADDR", "value": f"{name}-node-0-0.{name}"} in pod["spec"]["containers"][0]["env"]
    assert (labels["team"], labels.keys() & {UID_LABEL, QUEUE_LABEL}) == ("nlp", set())
    assert (pod["spec"]["restartPolicy"], UID_LABEL in pod["metadata"]["labels"]) == ("Never", True)
    assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == group["metadata"]["name"]


def test_a_jobset_waits_for_its_kind():
    sim = Simulation(runPolicy={"launcher": "jobset"}).settle()
    assert (sim.state, "Install JobSet's controller" in sim.status.message) == (
        ("Pending", "LauncherUnavailable"),
        True,
    )
    sim.cluster = replace(sim.cluster, launchers=frozenset(LAUNCHERS), unmanaged=frozenset({"jobset"}))
    assert "Add jobset.x-k8s.io/jobset" in sim.settle().status.message
    sim.cluster = replace(sim.cluster, unmanaged=frozenset())
    assert [child.launcher for child in sim.settle().children] == ["jobset"]


def test_a_jobset_that_may_shrink_is_refused_in_a_queue_only():
    sim = simulation("jobset", resources=ELASTIC).settle()
    assert (sim.state, "spec.resources.minNodes" in sim.status.message) == (("Failed", "InvalidSpec"), True)
    sim = simulation("jobset", resources=ELASTIC)
    sim.job.metadata.labels = {}
    assert place(sim, 3).settle(120).status.attempts[0].next_nodes == 3


def test_a_failed_pod_keeps_its_log_though_its_child_has_not_said_so_yet():
    sim = Simulation().start().end(1, reason="BadData")
    sim.change_pods(0, delete_by=sim.now.replace(minute=2)).settle()
    assert (sim.status.phase, len(sim.children)) == ("Failed", 1)
    assert not sim.settle(10).children, "the other pod still holds its GPUs"


def test_a_job_that_finishes_after_a_readmission_keeps_its_logs():
    sim = Simulation().start().suspend_child().end(0, 1, reason="Preempted").settle().resume_child().start()
    sim.end(0, 1, reason="Completed", code=0).settle().settle(60)
    assert (sim.status.phase, len(sim.children)) == ("Succeeded", 1)


class Server:
    """With Kueue's webhook for some kinds."""

    def __init__(self, served, managed, refused):
        self.served, self.managed, self.refused = served, managed, refused

    def serves(self, resource):
        return resource.kind.lower() in self.served

    def create(self, resource, body, dry_run):
        assert dry_run
        if (launcher := launcher_of(body)).name in self.refused:
            raise api.ApiError(403, "exceeded quota")
        template = template_of(body) | {"spec": template_of(body)["spec"] | {"restartPolicy": "Never"}}
        return launcher.render(body["metadata"], PodSet(template, 1, suspended=launcher.name in self.managed))


@pytest.mark.parametrize(
    ("served", "managed", "refused", "expected"),
    [
        ("jobset pytorchjob", "job jobset pytorchjob", "", "job"),
        ("jobset pytorchjob", "jobset pytorchjob", "", "jobset"),
        ("jobset pytorchjob", "pytorchjob", "", "pytorchjob"),
        ("pytorchjob", "jobset", "", "job"),
        ("jobset", "jobset", "job", "job"),
    ],
)
def test_the_kind_that_kueue_manages_is_found_by_dry_runs(served, managed, refused, expected):
    server = Server(served.split(), managed.split(), refused.split())
    assert managed_launcher(Recent(server), "team", "q") == expected


@pytest.mark.parametrize("managed", LAUNCHERS)
def test_auto_preparation_and_spares_all_take_the_managed_kind(managed):
    queue, kind = Queue(launcher=managed), LAUNCHERS[managed].kind
    assert rendered(simulation(queue=queue, policy={"prepare": "always"}))[-1]["kind"] == kind
    sim = place(place(simulation(queue=queue, resources=ELASTIC), 1).settle(120), 1)
    assert [each["kind"] for each in (rendered(sim)[-1], spares(sim))] == [kind] * 2
    assert LAUNCHERS[managed].read(spares(sim)).suspended


def test_auto_leaves_a_kind_that_kueue_has_stopped_managing():
    sim = simulation().settle().suspend_child()
    sim.workload = Workload("None yet.", exists=False)
    assert sim.settle().reasons == [None]
    sim.workload = Workload("None yet.", exists=False, launcher="jobset")
    sim.cluster = replace(sim.cluster, namespace=Namespace(queue=Queue(launcher="jobset")))
    assert [each.launcher for each in sim.settle().status.attempts] == ["job", "jobset"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize(
    ("admins", "jobs", "templates", "expected"),
    [
        ({PREFERRED: "block"}, {}, {}, {PREFERRED: "block"}),
        ({REQUIRED: "block"}, {REQUIRED: "rack"}, {}, {REQUIRED: "rack"}),
        ({PREFERRED: "block"}, {REQUIRED: "rack"}, {}, {REQUIRED: "rack"}),
        ({PREFERRED: "block"}, SLICES, {}, {PREFERRED: "block"} | SLICES),
        ({ANY: "true"}, {REQUIRED: "rack"}, {PREFERRED: "block"}, {PREFERRED: "block"}),
    ],
)
def test_the_pods_get_the_topology_that_is_stated_nearest(launcher, admins, jobs, templates, expected):
    assert topology_of(rendered(simulation(launcher, jobs, annotated(admins), **annotated(templates)))[-1]) == expected


@pytest.mark.parametrize(
    ("cpu_flavor", "expected"),
    [({}, {}), ({"nodeLabels": {"pool": "cpu"}, "topologyName": "t"}, {ANY: "true"}), (None, {ANY: "true"})],
)
def test_preparation_asks_for_a_topology_only_where_its_flavors_have_one(cpu_flavor, expected):
    flavors = {"gpu": {"nodeLabels": {"pool": "gpu"}, "topologyName": "t"}, "cpu": cpu_flavor}
    quota = [{"name": "cpu", "nominalQuota": 8}]
    offers = [{"name": name, "resources": quota} for name, flavor in flavors.items() if flavor is not None]
    queue = queue_of([{"coveredResources": ["cpu"], "flavors": offers}], flavors)
    sim = simulation("auto", {REQUIRED: "rack"} | SLICES, {"requireQueue": True}, queue, {"prepare": "always"})
    assert topology_of(rendered(sim)[-1]) == expected


@pytest.mark.parametrize(
    ("stated", "of_spares"),
    [
        (SLICES | {REQUIRED: "block"}, {REQUIRED: "block"}),
        ({f"{PODSET}slice-required-topology-constraints": '[{"topology": "rack", "size": 2}]'}, {ANY: "true"}),
    ],
)
def test_a_job_shrinks_by_whole_slices_and_its_spares_ask_for_none(stated, of_spares):
    sim = place(place(simulation(annotations=stated, resources=ELASTIC), 3).settle(120), 2)
    assert (sim.status.last_attempt.nodes, sim.status.last_attempt.node_counts) == (2, [2, 4])
    assert (topology_of(rendered(sim)[-1]), topology_of(spares(sim))) == (stated, of_spares)
