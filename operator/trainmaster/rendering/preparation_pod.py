"""Cuts a training pod down to what preparation needs: the job's image, identity, variables and files."""

import re

from trainmaster.api.base import Json
from trainmaster.api.placement import PreparationPod
from trainmaster.api.report import CORES_VARIABLE
from trainmaster.api.spec import Spec
from trainmaster.rendering import affinity, flavors, requests
from trainmaster.rendering.containers import as_env
from trainmaster.rendering.devices import Devices
from trainmaster.rendering.flavors import speaks_of_gpus
from trainmaster.rendering.gangs import GANGS
from trainmaster.rendering.kueue import TOPOLOGY_PREFIX
from trainmaster.rendering.merge import merge
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.topology import ANY_TOPOLOGY, asks_for_topology
from trainmaster.rendering.volumes import tied_to_a_node

_KEPT_FIELDS = {
    *("containers", "initContainers", "shareProcessNamespace", "imagePullSecrets", "volumes", "os"),
    *("serviceAccountName", "serviceAccount", "automountServiceAccountToken", "securityContext", "hostUsers"),
    *("dnsPolicy", "dnsConfig", "hostAliases", "enableServiceLinks"),
    *("priorityClassName", "schedulingGates", "restartPolicy", "terminationGracePeriodSeconds"),
    "tolerations",  # they force nothing, and a cluster may have no other nodes than those with GPUs
}
_PLACEMENT_FIELDS = {"nodeName", "nodeSelector", "affinity"}
# The image or the data may depend on these. Any other label may be one that only GPU nodes have.
_KEPT_NODE_LABELS = (
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
)
_SANDBOXES = re.compile(r"gvisor|runsc|kata")
# Labels and annotations also bring credentials and pass NetworkPolicies, so only those known to be for training go.
_FOR_TRAINING = (
    *("k8s.v1.cni.cncf.io/networks", "v1.multus-cni.io/", "networking.gke.io/interfaces"),
    *("networking.gke.io/default-interface", "devices.gke.io/", "cdi.k8s.io/", "nvidia.com/", "gpu-fraction"),
    *("gpu-memory", TOPOLOGY_PREFIX, *(gang.pod_key for gang in GANGS.values())),
)
_CONTAINER_RESOURCES = ("cpu", "memory", requests.DISK)


def preparation_template(training: Json, spec: Spec, devices: Devices, namespace: Namespace, is_queued: bool) -> Json:
    template = _cut_down(training, spec, namespace)
    if not is_queued:
        return template
    pod, needs_topology = template["spec"], asks_for_topology(training["metadata"]["annotations"])
    if flavors.has_only_gpu_flavors(namespace.queue, pod):
        # A node that is started for it is then one that training can use.
        affinity.require_card(pod, devices, namespace.site.gpu_label, is_queued)
    elif not needs_the_gpus_nodes(spec, pod, namespace):
        needs_topology = flavors.has_only_topology_flavors(namespace.queue, pod)
        flavors.avoid_gpu_flavors(namespace.queue, pod)
    template["metadata"]["annotations"] |= ANY_TOPOLOGY if needs_topology else {}
    return template


def _cut_down(template: Json, spec: Spec, namespace: Namespace) -> Json:
    settings = PreparationPod.model_validate(namespace.site.preparation.stated() | spec.preparation.stated())
    whole = template["spec"]
    pod = {key: value for key, value in whole.items() if key in _KEPT_FIELDS}
    if needs_the_gpus_nodes(spec, whole, namespace):
        pod |= {key: value for key, value in whole.items() if key in _PLACEMENT_FIELDS}
    else:
        _leave_out(pod, set(tied_to_a_node(whole, namespace.access_modes)))
        _place_anywhere(pod, whole)
    if settings.node_selector:
        pod["nodeSelector"] = pod.get("nodeSelector", {}) | settings.node_selector
    if _SANDBOXES.search(runtime := whole.get("runtimeClassName", "")) and not speaks_of_gpus(runtime):
        pod["runtimeClassName"] = runtime
    pod["securityContext"] = {key: value for key, value in pod["securityContext"].items() if key != "sysctls"}
    _drop_devices(pod)

    trainer = pod["containers"][0]
    trainer["resources"] = requests.of_preparation(settings, namespace.bounds)
    # A request sets no quota in the cgroup, so the trainer would start workers for all the node's cores.
    variables = {"NVIDIA_VISIBLE_DEVICES": "void", CORES_VARIABLE: str(requests.workers(trainer["resources"]))}
    trainer["env"] = merge(trainer["env"], as_env(variables), "env")
    metadata = {
        field: {key: value for key, value in entries.items() if not key.startswith(_FOR_TRAINING)}
        for field, entries in template["metadata"].items()
    }
    return {"metadata": metadata, "spec": pod}


def needs_the_gpus_nodes(spec: Spec, pod: Json, namespace: Namespace) -> bool:
    """With `prepare: always` it mounts even the volumes that only one node has, and so must go where training will."""
    return spec.run_policy.prepare == "always" and bool(tied_to_a_node(pod, namespace.access_modes))


def _place_anywhere(pod: Json, whole: Json) -> None:
    if selector := {key: value for key, value in whole.get("nodeSelector", {}).items() if key in _KEPT_NODE_LABELS}:
        pod["nodeSelector"] = selector
    pod["affinity"] = affinity.prefer_no_gpus()
    choices = [
        [rule for rule in term.get("matchExpressions", ()) if rule["key"] in _KEPT_NODE_LABELS]
        for term in affinity.required_terms(whole)
    ]
    if all(choices):  # an emptied alternative allows any node
        affinity.require(pod, choices)


def _containers(pod: Json) -> list[Json]:
    return [*pod["containers"], *pod.get("initContainers", ())]


def _drop_devices(pod: Json) -> None:
    for container in _containers(pod):
        if "resources" in container:
            container["resources"] = {
                kind: {
                    name: size for name, size in container["resources"][kind].items() if name in _CONTAINER_RESOURCES
                }
                for kind in ("requests", "limits")
                if kind in container["resources"]
            }
    huge = (each for each in pod["volumes"] if each.get("emptyDir", {}).get("medium", "").startswith("HugePages"))
    _leave_out(pod, {volume["name"] for volume in huge})


def _leave_out(pod: Json, volumes: set[str]) -> None:
    pod["volumes"] = [volume for volume in pod["volumes"] if volume["name"] not in volumes]
    for container in _containers(pod):
        for key in container.keys() & {"volumeMounts", "volumeDevices"}:
            container[key] = [use for use in container[key] if use["name"] not in volumes]
