import copy
import json

from tests.cluster.harness import HOST_POD
from tests.support.jobs import manifest, merged, with_faults
from tests.support.training import SHORT_RUN


def tiny_job(name="demo", **changes):
    return merged(manifest(name, **SHORT_RUN, podTemplate=copy.deepcopy(HOST_POD)), {"spec": changes})


def scripted_job(script, name="demo", **changes):
    """A shell script in the trainer's place, for what only the operator is tested on."""
    job = tiny_job(name, **changes)
    job["spec"]["podTemplate"] = {"spec": {"containers": [{"name": "pytorch", "command": ["sh", "-c", script]}]}}
    return job


def say(reason, code=1):
    return f"echo '{json.dumps({'reason': reason, 'message': f'Said {reason}.'})}' > /dev/termination-log; exit {code}"


SLEEP = "trap 'exit 1' TERM; sleep 600 & wait"


def reasons(status):
    return [attempt.get("reason") for attempt in status.get("attempts", [])]


def endless_job(name="demo", faults=None, step_seconds=0.2, **changes):
    """It trains slowly, as if it waited for a GPU, until the test lowers maxSteps."""
    slow = {"*": [["sleep_at", "training.trainer:Trainer.train_step", None, step_seconds]]}
    settings = {"training": {"maxSteps": 100_000}, "checkpoints": {"everySteps": 5}}
    return tiny_job(name, **merged(settings, changes), env=with_faults(slow | (faults or {})))


def step_of(status):
    return status.get("progress", {}).get("step", 0)


def reporting(report):
    """A script that serves this report, as a trainer would."""
    return f"echo '{json.dumps(report)}' > /tmp/report; httpd -p 9464 -h /tmp; {SLEEP}"


def labelled(job, **labels):
    """With Kueue's labels, as in queue_name="research"."""
    named = {f"kueue.x-k8s.io/{key.replace('_', '-')}": value for key, value in labels.items()}
    return merged(job, {"metadata": {"labels": named}})


def manifest_of(api_version, kind, name, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}} | fields
