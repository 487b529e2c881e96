"""Installs the stand-ins for Kubeflow's training operator, JobSet's controller and Kueue."""

import json
import sys
import time

from tests.cluster.harness import kueue_controller
from tests.cluster.harness.kinds import CHILDREN, JOBSETS, PYTORCH_JOBS
from tests.support.paths import external

UPSTREAM_CRD = external("crds/kubeflow.org_pytorchjobs.yaml")


def schemaless_crd(resource, namespaced=True):
    group, version = resource.api_version.split("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced" if namespaced else "Cluster",
            "names": {"kind": resource.kind, "plural": resource.plural},
            "versions": [
                {"name": version, "served": True, "storage": True, "subresources": {"status": {}}, "schema": schema}
            ],
        },
    }


def _suspend_on_creation(resource):
    """What Kueue's webhook does."""
    group, version = resource.api_version.split("/")
    path = "/spec/runPolicy/suspend" if resource == PYTORCH_JOBS else "/spec/suspend"
    rule = {"apiGroups": [group], "apiVersions": [version], "resources": [resource.plural]}
    queued = {"matchExpressions": [{"key": "kueue.x-k8s.io/queue-name", "operator": "Exists"}]}
    patch = {"expression": f"[JSONPatch{{op: 'add', path: '{path}', value: true}}]"}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"operations": ["CREATE"]}], "objectSelector": queued},
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": patch}],
        "reinvocationPolicy": "Never",
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": resource.plural}}
    yield common | {"kind": "MutatingAdmissionPolicy", "spec": policy}
    yield common | {"kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": resource.plural}}


def _spawn(cluster, module):
    cluster.spawn(sys.executable, "-m", f"tests.cluster.harness.{module}")


def install_kubeflow_stand_in(cluster):
    crd = UPSTREAM_CRD.read_text() if UPSTREAM_CRD.exists() else json.dumps(schemaless_crd(PYTORCH_JOBS))
    cluster.kubectl("apply", "--server-side", "-f", "-", stdin=crd)
    _spawn(cluster, "pytorchjob_controller")


def install_stand_ins(cluster):
    """Returns a function that turns off Kueue's integrations for the given launchers, and turns on the others."""
    install_kubeflow_stand_in(cluster)
    kinds = kueue_controller.KINDS.values()
    cluster.apply(
        schemaless_crd(JOBSETS), *(schemaless_crd(each, each.kind in kueue_controller.NAMESPACED) for each in kinds)
    )
    cluster.wait_for_crds()
    hooks = {launcher: list(_suspend_on_creation(resource)) for launcher, resource in CHILDREN.items()}
    cluster.apply(*(each for pair in hooks.values() for each in pair))
    _spawn(cluster, "jobset_controller")
    _spawn(cluster, "kueue_controller")

    def manage_all_but(*launchers):
        cluster.apply(*(binding for _, binding in hooks.values()))
        for launcher in launchers:
            cluster.kubectl("delete", "-f", "-", stdin=json.dumps(hooks[launcher][1]))
        time.sleep(2)  # until the API server has taken it up

    return manage_all_but
