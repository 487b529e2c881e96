"""What a job waits for, rather than failing for the lack of it."""

from trainmaster.api.job import TrainingJob
from trainmaster.api.placement import Launcher
from trainmaster.api.site import QUEUE_LABEL
from trainmaster.reconcile.attempts import queue_of
from trainmaster.reconcile.model import Cluster, Obstacle
from trainmaster.rendering.devices import device_claims
from trainmaster.rendering.launchers import BUILT_IN, LAUNCHERS


def missing_prerequisite(job: TrainingJob, cluster: Cluster) -> Obstacle | None:
    """What may yet appear: GitOps tools apply objects in any order."""
    spec, namespace = job.spec, cluster.namespace
    if namespace.site.require_queue and not queue_of(job, cluster):
        return Obstacle("QueueRequired", f"Jobs in this namespace must be queued. Add the label {QUEUE_LABEL}.")
    if namespace.site.require_queue and not namespace.has_kueue:
        return Obstacle(
            "QueueRequired",
            "Jobs in this namespace must be queued, but Kueue is not installed. Ask for it to be installed, or for the "
            "chart's jobs.requireQueue to be turned off.",
        )
    for kind, name in device_claims(spec, namespace.site):
        if namespace.claimed_gpus.get((kind, name), 0) is None:
            return Obstacle(
                "ClaimNotFound", f"There is no {kind} {name[:253]} in this namespace. Create it, or fix the name."
            )
    for claim in spec.claims():
        if claim not in cluster.claims:
            return Obstacle(
                "ClaimNotFound",
                f"There is no PersistentVolumeClaim {claim} in this namespace. Create it, or fix the name.",
            )
    return None if spec.run_policy.launcher == "auto" else _missing_launcher(spec.run_policy.launcher, cluster)


def _missing_launcher(name: Launcher, cluster: Cluster) -> Obstacle | None:
    launcher = LAUNCHERS[name]
    if name not in cluster.launchers:
        words = f"This cluster does not serve {launcher.kind}. Install {launcher.controller}"
    elif name in cluster.unmanaged:
        words = f"Kueue does not manage {launcher.kind}. Add {launcher.kueue_framework} to its integrations.frameworks"
    else:
        return None
    return Obstacle("LauncherUnavailable", f"{words}, or set runPolicy.launcher to {BUILT_IN.name}.")
