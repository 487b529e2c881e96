"""A real two-node Kubernetes in namespaces of its own. It has no route out, and changes nothing on the host."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

from tests.cluster.harness.real_controllers import install_real_controllers
from tests.cluster.harness.stand_ins import install_stand_ins
from tests.support.paths import ROOT
from tests.support.waiting import PATIENCE_SECONDS, wait_for
from trainmaster.api.job import API_VERSION
from trainmaster.rendering.launchers import node_rank as rank_of

HERE = Path(__file__).parent
HOME = Path(os.environ.get("CLUSTER_HOME") or Path(tempfile.gettempdir(), "trainmaster-cluster"))
HOST_IMAGE = "localhost/host:test"
OPERATOR_NAMESPACE = "trainmaster"

# The host image is empty: pods borrow the host's programs through a claim, which the restricted level allows.
HOST_VOLUME = {"name": "host", "persistentVolumeClaim": {"claimName": "host", "readOnly": True}}
HOST_MOUNTS = [
    {"name": "host", "mountPath": path, "subPath": path.lstrip("/"), "readOnly": True}
    for path in dict.fromkeys(["/usr", sys.base_prefix, str(ROOT), sys.prefix])
]
HOST_POD = {"spec": {"volumes": [HOST_VOLUME], "containers": [{"name": "pytorch", "volumeMounts": HOST_MOUNTS}]}}


class Unavailable(Exception):
    pass


class Cluster:
    def __init__(self):
        self._environment = os.environ | {"CLUSTER_HOME": str(HOME), "PYTHON": sys.executable}
        self._helpers = []

    def start(self):
        if os.geteuid() != 0:
            raise Unavailable("it needs root")
        if missing := [tool for tool in ("micromamba", "apt-get", "nsenter", "openssl") if not shutil.which(tool)]:
            raise Unavailable(f"it needs {', '.join(missing)}")
        if not Path("/sys/fs/cgroup/unified").exists() and not Path("/sys/fs/cgroup/memory").exists():
            raise Unavailable("it needs cgroup v1 hierarchies")
        for script in ("install.sh", "down.sh", "up.sh"):
            done = subprocess.run([HERE / script], env=self._environment, capture_output=True, text=True)
            if done.returncode:
                raise Unavailable(f"{script} failed: {done.stderr[-2000:]}")
        # Pods cannot write bytecode to a read-only mount.
        subprocess.run(
            [sys.executable, "-m", "compileall", "-q", ROOT / "operator", ROOT / "trainer_image"], check=True
        )

    def stop(self):
        for helper in self._helpers:
            helper.kill()
            helper.wait()
        subprocess.run([HERE / "down.sh"], env=self._environment, check=True)

    def _command(self, arguments):
        enter = f'. {HERE}/env.sh; exec nsenter -t "$(cat "$S/init.pid")" -n "$@"'
        return ["bash", "-c", enter, "-", *map(str, arguments)]

    def run(self, *arguments, stdin=None, check=True):
        """Runs a command in the cluster's network."""
        done = subprocess.run(
            self._command(arguments), env=self._environment, input=stdin, capture_output=True, text=True, cwd=ROOT
        )
        assert not (check and done.returncode), f"{arguments}: {done.stdout}{done.stderr}"
        return done

    def spawn(self, *arguments, **options):
        self._helpers.append(subprocess.Popen(self._command(arguments), env=self._environment, cwd=ROOT, **options))
        return self._helpers[-1]

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options).stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def fetch(self, url, check=True):
        return self.run(next(HOME.glob("deb/**/bin/busybox")), "wget", "-qO-", url, check=check).stdout

    def namespace(self, name=None, restricted=True):
        return Namespace(self, name or f"test-{uuid.uuid4().hex[:8]}", restricted)

    def helm_install(self, release="trainmaster", chart="helm/trainmaster", **values):
        values = {
            "image": {"repository": "localhost/host", "tag": "test"},
            "trainerImage": {"repository": "localhost/host", "tag": "test"},
            "pollSeconds": 0.5,
            "extraVolumes": [HOST_VOLUME],
            "extraVolumeMounts": HOST_MOUNTS,
            "nodeSelector": {"kubernetes.io/hostname": "node1"},
        } | values
        command = f"helm upgrade --install {release} {chart} -n {OPERATOR_NAMESPACE} --wait --timeout 3m -f -"
        self.run(*command.split(), stdin=json.dumps(values))

    def operator_log(self):
        return self.kubectl("logs", "-n", OPERATOR_NAMESPACE, "deploy/trainmaster", check=False)

    def operator_urls(self):
        pods = self.get("-n", OPERATOR_NAMESPACE, "pods")["items"]
        return [
            f"http://{pod['status']['podIP']}:9090/metrics"
            for pod in pods
            if "deletionTimestamp" not in pod["metadata"]
        ]

    def restart_operator(self):
        self.kubectl("-n", OPERATOR_NAMESPACE, "delete", "pods", "--all")

    def processes(self, *words):
        """Those of this cluster that have all the words among their arguments."""
        found = []
        for process in psutil.Process(int((HOME / "state/init.pid").read_text())).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] if set(words) <= {Path(word).name for word in process.cmdline()} else []
        return found

    def rank(self, number, attempt):
        """A spare has no sockets yet."""
        for process in self.processes("trainmaster_trainer.run.rank"):
            with contextlib.suppress(psutil.Error, OSError):
                variables, files = process.environ(), map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())
                place = int(variables["RANK"]), json.loads(variables["TRAINMASTER_ASSIGNMENT"])["attempt"]
                if place == (number, attempt) and any(file.startswith("socket:") for file in files):
                    return process
        return None

    @contextlib.contextmanager
    def paused(self, program):
        (process,) = self.processes(program)
        process.suspend()
        try:
            yield
        finally:
            process.resume()

    @contextlib.contextmanager
    def cut_off(self, node):
        self.run("ip", "link", "set", f"v{node}", "down")
        try:
            yield
        finally:
            self.run("ip", "link", "set", f"v{node}", "up")
            self.kubectl("wait", "--for=condition=Ready", "node", node, "--timeout=90s")

    def install_controllers(self):
        if folder := os.environ.get("CLUSTER_CONTROLLERS"):
            self._manage_all_but = install_real_controllers(self, Path(folder), HOME / "state")
        else:
            self._manage_all_but = install_stand_ins(self)

    @contextlib.contextmanager
    def kueue_without(self, *launchers):
        """From 0.19 on, Kueue is installed without pytorchjob by default."""
        self._manage_all_but(*launchers)
        try:
            yield
        finally:
            self._manage_all_but()

    def wait_for_crds(self):
        """kubectl fails on one that has no conditions yet."""
        wait_for(
            lambda: (
                self.run("kubectl", "wait", "--for=condition=Established", "crd", "--all", check=False).returncode == 0
            )
        )

    def advertise_gpus(self, **products):
        """Two on each node, of the card that is given for it."""
        for node, product in products.items():
            capacity = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "2"}}})
            self.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", capacity)
            self.kubectl("label", "--overwrite", "node", node, f"nvidia.com/gpu.product={product}")

    def import_image(self, archive):
        for node in (1, 2):
            self.run(
                "ctr", "-a", HOME / f"state/node{node}/containerd.sock", "-n", "k8s.io", "images", "import", archive
            )


class Namespace:
    def __init__(self, cluster, name, restricted):
        self.cluster, self.name = cluster, name
        labels = {"pod-security.kubernetes.io/enforce": "restricted"} if restricted else {}
        cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
        self.claim("host", "/")

    def claim(self, name, folder, mode="ReadWriteMany"):
        volume, size = f"{self.name}-{name}", {"storage": "1Gi"}
        common = {"accessModes": [mode], "storageClassName": ""}
        self.cluster.apply(
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": volume},
                "spec": common
                | {
                    "capacity": size,
                    "hostPath": {"path": str(folder)},
                    "claimRef": {"name": name, "namespace": self.name},
                },
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": name, "namespace": self.name},
                "spec": common | {"resources": {"requests": size}, "volumeName": volume},
            },
        )

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.name, *arguments, **options)

    def items(self, kind):
        return self.cluster.get("-n", self.name, kind)["items"]

    def pods_after_preparation(self):
        """A preparation's pod outlives its Job until the garbage collector gets to it."""
        wait_for(lambda: not any("-prepare-" in pod["metadata"]["name"] for pod in self.items("pods")))
        return self.items("pods")

    def apply(self, manifest):
        self.kubectl("apply", "-f", "-", stdin=json.dumps(manifest))

    def patch(self, job, **spec):
        self.kubectl("patch", "trainingjob", job, "--type=merge", "-p", json.dumps({"spec": spec}))

    def status(self, job):
        path = f"/apis/{API_VERSION}/namespaces/{self.name}/trainingjobs/{job}"
        body = json.loads(self.cluster.kubectl("get", "--raw", path))  # which spares kubectl its discovery
        return body["status"] if body["status"]["observedGeneration"] == body["metadata"]["generation"] else {}

    def wait(self, job, condition, seconds=PATIENCE_SECONDS):
        """The job's status once the condition holds. A job that ends without it fails the test at once."""

        def reached():
            status = self.status(job)
            if status and condition(status):
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), self.diagnosis()
            return None

        return wait_for(reached, seconds, self.diagnosis)

    def finish(self, job, phase="Succeeded", seconds=PATIENCE_SECONDS):
        return self.wait(job, lambda status: status["phase"] == phase, seconds)

    def reach_step(self, job, step):
        return self.wait(
            job, lambda status: status["phase"] == "Running" and status.get("progress", {}).get("step", 0) >= step
        )

    def evict(self, node_rank):
        """Of the newest attempt, as a drain or an autoscaler would."""
        pods = [pod["metadata"] for pod in self.items("pods") if node_rank == rank_of(pod["metadata"])]
        name = max(pods, key=lambda pod: int(pod["labels"]["trainmaster.dev/attempt"]))["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self.name}/pods/{name}/eviction"
        self.cluster.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    def diagnosis(self):
        statuses = [job["status"] | {"conditions": None} for job in self.items("trainingjobs")]
        logs = self.kubectl("logs", "-l", "trainmaster.dev/job-uid", "--prefix", "--tail=30", check=False)
        overview = self.kubectl("get", "pods,jobs,events", check=False)
        return "\n".join([json.dumps(statuses, indent=1), overview[-4000:], logs, self.cluster.operator_log()[-3000:]])

    def delete(self):
        self.cluster.kubectl("delete", "namespace", self.name, "--wait=false", "--ignore-not-found")
