"""Runs the real JobSet controller, Kueue and Kubeflow training operator, with their webhooks, in the stand-ins' place.

The folder holds the programs `jobset`, `kueue` and `training-operator`, and each project's CRDs and webhook
configurations in `jobset.yaml` and so on, as its release has them. Anything else in those files is left out.
Without `training-operator`, Kubeflow's stand-in runs.
"""

import base64
import json
from pathlib import Path

from ruamel.yaml import YAML

from tests.cluster.harness.kinds import FRAMEWORKS
from tests.cluster.harness.kueue_controller import PODS_READY_SECONDS
from tests.cluster.harness.stand_ins import install_kubeflow_stand_in
from tests.support.waiting import wait_for

_WEBHOOKS_FOR = {"jobs", "jobsets", "pytorchjobs", "workloads", "clusterqueues", "resourceflavors"}
_DEFAULT_CERTIFICATES = Path("/tmp/k8s-webhook-server/serving-certs")  # Kubeflow takes no other


def _manifests(file, namespace, service, port):
    for document in YAML(typ="safe").load_all(file):
        if document and document["kind"] == "CustomResourceDefinition":
            if webhook := document["spec"].get("conversion", {}).get("webhook"):
                webhook["clientConfig"]["service"] |= {"namespace": namespace, "name": service, "port": port}
            yield document
        elif document and document["kind"].endswith("WebhookConfiguration"):
            document["webhooks"] = [
                hook for hook in document["webhooks"] if hook["rules"][0]["resources"][0] in _WEBHOOKS_FOR
            ]
            for hook in document["webhooks"]:
                hook["clientConfig"]["service"] |= {"namespace": namespace, "name": service, "port": port}
            yield document
    spec = {"type": "ExternalName", "externalName": "localhost"}
    yield {"apiVersion": "v1", "kind": "Service", "metadata": {"name": service, "namespace": namespace}, "spec": spec}


def _spawn(cluster, command, namespace, log):
    with log.open("a") as file:
        return cluster.spawn("env", f"NAMESPACE={namespace}", *command, stdout=file, stderr=file)


def _wait_for_webhook(cluster, port):
    wait_for(lambda: cluster.run("bash", "-c", f"</dev/tcp/127.0.0.1/{port}", check=False).returncode == 0)


def _start(cluster, command, namespace, service, secret, port, folders, log):
    cluster.kubectl("create", "namespace", namespace)
    cluster.kubectl("create", "secret", "generic", secret, "-n", namespace)
    objects = list(_manifests(command[0].with_suffix(".yaml"), namespace, service, port))
    cluster.kubectl("create", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    cluster.wait_for_crds()
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.iterdir():
            stale.unlink()
    process = _spawn(cluster, command, namespace, log)
    # Each makes its own certificate, and waits for a kubelet to mount it.
    files = wait_for(lambda: cluster.get("-n", namespace, "secret", secret).get("data"))
    for folder in folders:
        for name in ("tls.key", "tls.crt"):
            (folder / name).write_bytes(base64.b64decode(files[name]))
    _wait_for_webhook(cluster, port)
    return process


def _start_jobset(cluster, folder, state):
    configuration = {
        "apiVersion": "config.jobset.x-k8s.io/v1alpha1",
        "kind": "Configuration",
        "webhook": {"host": "127.0.0.1", "port": 9445, "certDir": str(state / "jobset")},
    }
    (state / "jobset.json").write_text(json.dumps(configuration))
    options = ["--metrics-bind-address=0", "--health-probe-bind-address=0", "--leader-elect=false"]
    _start(
        cluster,
        [folder / "jobset", *options, f"--config={state}/jobset.json"],
        "jobset-system", "jobset-webhook-service", "jobset-webhook-server-cert", 9445,
        [state / "jobset", _DEFAULT_CERTIFICATES],  # it serves from the first, but waits for the second
        state / "log/jobset.log",
    )  # fmt: skip


def _start_kubeflow(cluster, folder, state):
    # For an earlier release's workers. Kubeflow's own uses an nslookup that the test image does not have.
    wait = "until nc -w 1 {{.MasterAddr}} 9464 -e true; do sleep 1; done"
    (state / "init.json").write_text(
        json.dumps([{"name": "init-pytorch", "image": "localhost/host:test", "command": ["sh", "-c", wait]}])
    )
    options = ["--enable-scheme=pytorchjob", "--metrics-bind-address=0", "--health-probe-bind-address=0"]
    _start(
        cluster,
        [folder / "training-operator", *options, f"--pytorch-init-container-template-file={state}/init.json"],
        "kubeflow", "training-operator", "training-operator-webhook-cert", 9443,
        [_DEFAULT_CERTIFICATES],
        state / "log/kubeflow.log",
    )  # fmt: skip


def install_real_controllers(cluster, folder, state):
    """Returns a function that turns off Kueue's integrations for the given launchers, and turns on the others."""
    _start_jobset(cluster, folder, state)  # first, since Kubeflow goes on reading the default folder
    if (folder / "training-operator").exists():
        _start_kubeflow(cluster, folder, state)
    else:
        install_kubeflow_stand_in(cluster)
    configuration = {
        "apiVersion": "config.kueue.x-k8s.io/v1beta2",
        "kind": "Configuration",
        "health": {"healthProbeBindAddress": "127.0.0.1:8081"},
        "metrics": {"bindAddress": "0"},
        "webhook": {"host": "127.0.0.1", "port": 9444, "certDir": str(state / "kueue")},
        "leaderElection": {"leaderElect": False},
        "integrations": {"frameworks": list(FRAMEWORKS.values())},
        "featureGates": {"VisibilityOnDemand": False},
        "waitForPodsReady": {
            "timeout": f"{PODS_READY_SECONDS}s",
            "blockAdmission": False,
            "requeuingStrategy": {"backoffBaseSeconds": 5},
        },
    }
    (state / "kueue.json").write_text(json.dumps(configuration))
    command = [folder / "kueue", f"--config={state}/kueue.json"]
    kueue = _start(
        cluster,
        command,
        "kueue-system", "kueue-webhook-service", "kueue-webhook-server-cert", 9444,
        [state / "kueue"],
        state / "log/kueue.log",
    )  # fmt: skip

    def manage_all_but(*launchers):
        nonlocal kueue
        kueue.kill()
        kueue.wait()
        changes = {"integrations": {"frameworks": [each for name, each in FRAMEWORKS.items() if name not in launchers]}}
        (state / "kueue.json").write_text(json.dumps(configuration | changes))
        kueue = _spawn(cluster, command, "kueue-system", state / "log/kueue.log")
        _wait_for_webhook(cluster, 9444)

    return manage_all_but
