"""Which jobs name which, so that a waiting job is woken by its source and never has to look."""

import contextlib
import functools
import json
from collections import defaultdict

from trainmaster import kube as api
from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest
from trainmaster.api.job import TrainingJob
from trainmaster.api.manifest import validate_job
from trainmaster.api.status import Status
from trainmaster.reconcile.model import OtherJob
from trainmaster.reconcile.references import named_jobs
from trainmaster.reconcile.sources import LONGEST_CHAIN

Key = tuple[str, str]  # a namespace and a name


def _key(body: Json) -> Key:
    return body["metadata"]["namespace"], body["metadata"]["name"]


def _names(body: Json) -> list[str]:
    return list(dict.fromkeys(named_jobs(body["spec"]).values()))


def _ending(body: Json) -> str | None:
    """Its phase, if its present spec has ended."""
    status = body.get("status", {})
    has_ended = status.get("observedGeneration") == body["metadata"]["generation"] and "finishedAt" in status
    return status["phase"] if has_ended else None


def _standing(body: Json) -> object:
    """All that concerns the jobs that name it."""
    ending = _ending(body)
    return body["metadata"]["uid"], body["metadata"]["generation"], ending, ending and body["status"]["reason"]


@functools.lru_cache(256)
def _validated(text: str) -> TrainingJob | None:
    """Many jobs may name the same one."""
    with contextlib.suppress(InvalidManifest):
        return validate_job(json.loads(text))
    return None


class JobGraph:
    """Changed on the event loop only."""

    def __init__(self, kube: api.Kube) -> None:
        self._kube, self._bodies = kube, dict[Key, Json]()
        self._dependents: defaultdict[Key, set[Key]] = defaultdict(set)

    def note(self, body: Json, deleted: bool = False) -> list[str]:
        """Returns the UIDs of the jobs to which this is news."""
        known = self._bodies.get(key := _key(body))
        if deleted and not (known and known["metadata"]["uid"] == body["metadata"]["uid"]):
            return []
        for name in _names(known) if known else ():
            self._dependents[key[0], name].discard(key)
            if not self._dependents[key[0], name]:
                del self._dependents[key[0], name]
        if deleted:
            del self._bodies[key]
        else:
            self._bodies[key] = body
            for name in _names(body):
                self._dependents[key[0], name].add(key)
        if known and not deleted and _standing(known) == _standing(body):
            return []
        return [self._bodies[each]["metadata"]["uid"] for each in self._downstream(key)]

    def _downstream(self, key: Key) -> list[Key]:
        """Nearest first. Those further on are checked by the models that this one starts from."""
        found, seen = [key], {key}
        for each in found:
            found += (new := self._dependents.get(each, set()) - seen)
            seen |= new
        return found[1:]

    def others_of(self, body: Json) -> dict[str, OtherJob]:
        """The jobs that it names, and those that they name in turn."""
        namespace, names, found = body["metadata"]["namespace"], _names(body), {}
        status = body.get("status", {})
        is_settled = status.get("sources") and status.get("observedGeneration") == body["metadata"]["generation"]
        for name in names:
            other = self._bodies.get((namespace, name))
            # The cache may not have it yet, or may lack the edit that has made its result an old one.
            if not is_settled and (other is None or _ending(other) == "Succeeded"):
                other = self._kube.get(api.TRAINING_JOBS, namespace, name)
            if other is None:
                continue
            document = {key: other[key] for key in ("apiVersion", "kind", "spec")} | {"metadata": {"name": name}}
            own = Status.model_validate(other.get("status", {}))
            found[name] = OtherJob(_validated(json.dumps(document)), own, other["metadata"]["generation"])
            if len(names) < 4 * LONGEST_CHAIN:
                names += (each for each in _names(other) if each not in names)
        return found
