"""What the watches have shown of each job. Only a hint: nothing is created or deleted without a live read."""

from dataclasses import dataclass, field

from trainmaster.api.base import Json
from trainmaster.api.report import Report
from trainmaster.reconcile.model import Child, Obstacle, Pod
from trainmaster.rendering import kueue


@dataclass
class Entry:
    """Changed on the event loop only; a reconcile works on a copy."""

    job: Json | None = None
    children: dict[str, Child] = field(default_factory=dict)
    # A deleted pod stays until its attempt is past, because its outcome is recorded nowhere else.
    pods: dict[str, Pod] = field(default_factory=dict)
    reports: dict[int, Report] = field(default_factory=dict)
    refusals: dict[int, Obstacle] = field(default_factory=dict)

    def copy(self) -> "Entry":
        return Entry(self.job, dict(self.children), dict(self.pods), dict(self.reports), dict(self.refusals))

    def remember_job(self, body: Json) -> bool:
        """Whether it is news. The answer to our own write and the watch both bring it, in either order."""
        if is_news := self.job is None or _version(body) > _version(self.job):
            # The others are bulky: kubectl keeps the whole manifest in one.
            annotations = {
                key: text for key, text in body["metadata"].get("annotations", {}).items() if kueue.PREFIX in key
            }
            metadata = body["metadata"] | {"annotations": annotations}
            metadata.pop("managedFields", None)
            self.job = body | {"metadata": metadata}
        return is_news

    def forget_all_but(self, attempt: int) -> None:
        self.pods = {uid: pod for uid, pod in self.pods.items() if not pod.gone or pod.attempt == attempt}
        self.reports = {key: report for key, report in self.reports.items() if key == attempt}
        self.refusals = {key: refusal for key, refusal in self.refusals.items() if key == attempt}


def _version(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])
