"""A job with its volumes and working folder as one word, which gets through any launcher's shell unchanged."""

import base64
import json
import os
import uuid
from pathlib import Path

from trainmaster.api.job import TrainingJob
from trainmaster.api.manifest import validate_job
from trainmaster.api.reasons import Failure, Reason


def encode(job: TrainingJob, volumes: dict[str, str], folder: Path) -> str:
    """Scripts and command lines are open to all, so the values of `env` go through this process's environment."""
    spec = {key: value for key, value in job.spec.stated().items() if key not in ("env", "envFrom", "podTemplate")}
    document = job.stated() | {"metadata": {"name": job.metadata.name}, "spec": spec, "status": None}
    content: dict[str, object] = {"job": document, "volumes": volumes, "folder": str(folder)}
    if values := {each.name: each.value or "" for each in job.spec.env if each.value_from is None}:
        carrier = f"TRAINMASTER_SECRET_{uuid.uuid4().hex[:8].upper()}"
        os.environ[carrier] = json.dumps(values)
        content |= {"carrier": carrier, "variables": list(values)}
    return base64.urlsafe_b64encode(json.dumps(content).encode()).decode()


def decode(payload: str) -> tuple[TrainingJob, dict[str, str], Path]:
    content = json.loads(base64.urlsafe_b64decode(payload))
    if names := content.get("variables"):
        values = dict(os.environ) | json.loads(os.environ.pop(content["carrier"], "{}"))
        if missing := [name for name in names if name not in values]:
            raise Failure(
                Reason.INVALID_SPEC,
                f"spec.env: this task did not inherit the environment that it was submitted from, so it lacks "
                f"{', '.join(missing)}. Set them where it runs.",
            )
        content["job"]["spec"]["env"] = [{"name": name, "value": values[name]} for name in names]
    return validate_job(content["job"]), content["volumes"], Path(content["folder"])
