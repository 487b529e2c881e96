"""Runs the commands of docs/tutorial.md as they are printed."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cluster.harness import HOME, HOST_MOUNTS, HOST_VOLUME
from tests.cluster.jobs import manifest_of
from tests.support.marks import in_acceptance
from tests.support.models import download
from tests.support.paths import ROOT, path_with_vllm
from tests.support.training import CHAT_TEMPLATE
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(2400)]
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGES = ("docker.io/library/busybox:1.37", "docker.io/vllm/vllm-openai-cpu:v0.36.0")


def commands(first, last):
    """Of these sections."""
    sections = re.split(r"(?m)^## ", TUTORIAL)[first : last + 1]
    return "set -euo pipefail\n" + "".join(re.findall(r"(?s)```sh\n(.*?)```", "".join(sections)))


def hub_cache(folder, model):
    """Pods reach no hub, so they get a cache of it."""
    repository, commit = folder / f"models--{MODEL.replace('/', '--')}", "0" * 40
    shutil.copytree(model, snapshot := repository / "snapshots" / commit)
    if "chat_template" not in (snapshot / "tokenizer_config.json").read_text():
        (snapshot / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


def in_cel(value):
    """CEL has no lists or maps of mixed types."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: dyn({in_cel(each)})" for key, each in value.items()) + "}"
    return json.dumps(value)


def lend_the_hosts_programs(cluster, team):
    """The images are empty, so a policy gives each pod what the real ones would hold."""
    for node in (1, 2):
        socket = HOME / f"state/node{node}/containerd.sock"
        cluster.run("ctr", "-a", socket, "-n", "k8s.io", "images", "tag", "--force", "localhost/host:test", *IMAGES)
    variables = {"PATH": path_with_vllm(), "HF_HUB_CACHE": "/hub", "HF_HUB_OFFLINE": "1"}
    added = {
        "/spec/volumes/-": [HOST_VOLUME, {"name": "hub", "persistentVolumeClaim": {"claimName": "hub"}}],
        "/spec/containers/0/volumeMounts/-": [*HOST_MOUNTS, {"name": "hub", "mountPath": "/hub"}],
        "/spec/containers/0/env/-": [{"name": name, "value": value} for name, value in variables.items()],
    }
    patches = [
        f"JSONPatch{{op: 'add', path: '{path}', value: {in_cel(each)}}}" for path in added for each in added[path]
    ]
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    policy = {
        "matchConstraints": {
            "resourceRules": [rule],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": team.name}},
        },
        "matchConditions": [{"name": "not-busybox", "expression": "has(object.spec.containers[0].env)"}],
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": f"[{', '.join(patches)}]"}}],
        "reinvocationPolicy": "Never",
    }
    version = "admissionregistration.k8s.io/v1beta1"
    cluster.apply(
        manifest_of(version, "MutatingAdmissionPolicy", team.name, spec=policy),
        manifest_of(version, "MutatingAdmissionPolicyBinding", team.name, spec={"policyName": team.name}),
    )


def offer_a_volume(cluster, team, folder):
    """In the place of a storage class."""
    claim = {"name": "helpdesk", "namespace": team.name}
    volume = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "10Gi"}, "hostPath": {"path": str(folder)}}
    cluster.apply(manifest_of("v1", "PersistentVolume", f"{team.name}-helpdesk", spec=volume | {"claimRef": claim}))


@pytest.mark.parametrize("size", ["tiny", in_acceptance("real")])
def test_the_tutorial(cluster, data, outputs, tmp_path, size):
    """At its real size it also installs. Otherwise the model's name leads to a tiny one."""
    checkout, cache = (
        tmp_path / "checkout",
        hub_cache(tmp_path / "hub", download(MODEL) if size == "real" else data / "qwen2"),
    )
    if size == "real":
        shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "runs", "tests", "__pycache__"))
    else:
        shutil.copytree(ROOT / "examples", checkout / "examples")
    programs = checkout / ".venv/bin" if size == "real" else Path(sys.executable).parent
    offline = {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    variables = os.environ | {"HF_HOME": str(tmp_path / "home")} | (offline if size == "tiny" else {})
    variables |= {"PATH": f"{programs}:{os.environ['PATH']}", "OMP_NUM_THREADS": "2" if size == "real" else "1"}
    began = time.monotonic()
    here = subprocess.run(
        ["bash", "-c", commands(1 if size == "real" else 2, 5)],
        cwd=checkout,
        env=variables,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    print(f"From data to a local answer: {time.monotonic() - began:.0f} s")
    assert re.search(r"(?s)```yaml\n(.*?)```", TUTORIAL)[1] in here
    assert re.search(r"(?s)\u27e6.*30 steps, [\d,]+ tokens.*step 30/30.*Succeeded", here)

    team = cluster.namespace()
    team.claim("hub", cache)
    lend_the_hosts_programs(cluster, team)
    offer_a_volume(cluster, team, outputs)
    wait_for(lambda: team.items("serviceaccounts"))
    shutil.copy(HOME / "state/admin.kubeconfig", config := tmp_path / "kubeconfig")
    cluster.kubectl("--kubeconfig", config, "config", "set-context", "--current", "--namespace", team.name)
    setting = [f"KUBECONFIG={config}", *(f"{name}={value}" for name, value in offline.items())]
    script = f"PATH={programs}:$PATH; cd {checkout}/runs/tutorial\n{commands(6, 9)}"
    try:
        done = cluster.run(
            "timeout", 1500 if size == "real" else 600, "env", *setting, "bash", "-c", script, check=False
        )
        assert done.returncode == 0, f"{done.stdout[-2000:]}{done.stderr[-2000:]}\n{team.diagnosis()}"
    finally:
        team.delete()

    assert "step 30/30" in done.stdout
    assert "<html" in (checkout / "runs/tutorial/report.html").read_text()
    reply = json.JSONDecoder().raw_decode(done.stdout[re.search(r'\{"(id|choices)"', done.stdout).start() :])[0]
    served, local = reply["choices"][0]["message"]["content"].strip(), here.partition("report.html\n")[2]
    # A tiny model writes noise, which the terminal gets with its control characters spelled out.
    letters = ["".join(re.findall("[A-Za-z]", text)) for text in (served, re.sub(r"\\x..|\\r", "", local))]
    assert letters[0]
    assert letters[1].startswith(letters[0])
    assert size == "tiny" or (served == local.strip() and f'The answer is "{served}"' in TUTORIAL)
