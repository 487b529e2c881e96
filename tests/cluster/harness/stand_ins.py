"""Installs the stand-ins for Kubeflow's training operator and Kueue."""

import json
import sys
import time

from tests.cluster.harness import kueue_controller
from tests.support.paths import external
from trainmaster import kube as api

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


def _suspend_on_creation(resource, path):
    """What Kueue's webhook does."""
    rule = {"apiGroups": [resource.api_version.split("/")[0]], "apiVersions": ["v1"], "resources": [resource.plural]}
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


def install_stand_ins(cluster):
    """Returns a function that turns Kueue's PyTorchJob integration on or off."""
    crd = UPSTREAM_CRD.read_text() if UPSTREAM_CRD.exists() else json.dumps(schemaless_crd(api.PYTORCH_JOBS))
    cluster.kubectl("apply", "--server-side", "-f", "-", stdin=crd)
    kinds = kueue_controller.KINDS.values()
    cluster.apply(*(schemaless_crd(each, each.kind in kueue_controller.NAMESPACED) for each in kinds))
    cluster.wait_for_crds()
    policy, binding = _suspend_on_creation(api.PYTORCH_JOBS, "/spec/runPolicy/suspend")
    cluster.apply(*_suspend_on_creation(api.JOBS, "/spec/suspend"), policy, binding)
    for module in ("pytorchjob_controller", "kueue_controller"):
        cluster.spawn(sys.executable, "-m", f"tests.cluster.harness.{module}")

    def manage_pytorchjobs(is_on):
        cluster.kubectl("apply" if is_on else "delete", "-f", "-", stdin=json.dumps(binding))
        time.sleep(2)  # until the API server has taken it up

    return manage_pytorchjobs
