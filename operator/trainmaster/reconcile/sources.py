"""A job that names others waits for them, and then pins what they have committed."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.status import Source, Status
from trainmaster.reconcile.model import OtherJob, State
from trainmaster.reconcile.references import named_jobs, result_of, with_results

LONGEST_CHAIN = 32
WAITING, NOT_FOUND = "WaitingForJob", "JobNotFound"
REASONS = (WAITING, NOT_FOUND, Reason.SOURCE_FAILED.value, Reason.CIRCULAR_SOURCE.value)


@dataclass(frozen=True)
class Resolved:
    job: TrainingJob  # while it is held, as near to what it will be as is known
    pins: list[Source] | None = None
    hold: State | None = None  # why it cannot start


def _names(job: TrainingJob) -> list[str]:
    return list(dict.fromkeys(named_jobs(job.spec.stated()).values()))


def pins_in_force(job: TrainingJob, status: Status) -> dict[str, Source]:
    """They hold from the first attempt on, until the job begins a new run, or is edited after one has changed."""
    last, is_edited = status.last_attempt, status.observed_generation != job.metadata.generation
    if not last or last.output != job.spec.output.location or (status.reason == Reason.SOURCE_CHANGED and is_edited):
        return {}
    return {each.job: each for each in status.sources or ()}


def _committed(name: str, other: OtherJob | None) -> Source | None:
    if not (other and other.job and other.phase == "Succeeded" and not other.status.refused_edit):
        return None
    with contextlib.suppress(Failure, KeyError):
        pins = {each.job: each for each in other.status.sources or ()}
        return result_of(name, with_results(other.job, pins).spec, other.status)
    return None


def expected_job(job: TrainingJob, others: Mapping[str, TrainingJob], by_shape: bool) -> TrainingJob | None:
    """With what its sources will leave. None if one of them is not known. Raises a Failure."""
    known: dict[str, Source | None] = {}

    def expected(each: TrainingJob, depth: int) -> TrainingJob | None:
        for name in (name for name in _names(each) if name not in known):
            known[name] = None
            with contextlib.suppress(Failure):  # that job will say so itself
                if name in others and depth < LONGEST_CHAIN and (found := expected(others[name], depth + 1)):
                    known[name] = result_of(name, found.spec)
        sources = {name: source for name in _names(each) if (source := known[name])}
        return with_results(each, sources, by_shape) if len(sources) == len(_names(each)) else None

    return expected(job, 0)


def circle_of(job: TrainingJob, others: Mapping[str, TrainingJob]) -> list[str] | None:
    """The names on a way from this job back to itself."""
    ways, seen = [[job.metadata.name]], set[str]()
    for way in ways:
        for name in _names(job if len(way) == 1 else others[way[-1]]):
            if name == job.metadata.name:
                return [*way, name]
            if name in others and name not in seen:
                seen.add(name)
                ways.append([*way, name])
    return None


def _hold(path: str, name: str, other: OtherJob | None) -> State:
    """Its words do not follow the source's progress, so a job that waits causes no writes."""
    if other is None:
        words = f"spec.{path}: there is no TrainingJob {name} in this namespace. Apply it, or fix the name."
        return State("Pending", NOT_FOUND, words)
    if other.phase == "Failed" or (other.phase == "Succeeded" and other.status.refused_edit):
        cause = other.status.reason if other.phase == "Failed" else "EditRefused"
        words = f"spec.{path}: TrainingJob {name} has failed ({cause}). This job starts once that one has succeeded."
        return State("Failed", Reason.SOURCE_FAILED.value, words)
    return State("Pending", WAITING, f"Waiting for TrainingJob {name} to succeed, for spec.{path}.")


def resolve(job: TrainingJob, status: Status, others: Mapping[str, OtherJob]) -> Resolved:
    if not (names := named_jobs(job.spec.stated())):
        return Resolved(job)
    held, pins = pins_in_force(job, status), {}
    for name in names.values():
        present = _committed(name, others.get(name))
        if name in held:
            is_outdated = present.commits != held[name].commits if present else held[name].outdated
            pins[name] = held[name].model_copy(update={"outdated": is_outdated or None})
        elif present:
            pins[name] = present
    kept = [pin for name, pin in pins.items() if name in held] or None
    jobs = {name: each.job for name, each in others.items() if each.job}
    holds = [_hold(path, name, others.get(name)) for path, name in names.items() if name not in pins]
    try:
        if not holds:
            return Resolved(with_results(job, pins), list(pins.values()))
        if circle := circle_of(job, jobs):
            words = f"These jobs wait for each other: {' -> '.join(circle)[:1000]}. Change one of their job:// names."
            return Resolved(job, kept, State("Failed", Reason.CIRCULAR_SOURCE.value, words))
        worst = min(holds, key=lambda each: (each.phase != "Failed", each.reason == WAITING))
        return Resolved(expected_job(job, jobs, by_shape=True) or job, kept, worst)
    except Failure as failure:
        return Resolved(job, kept, State("Failed", failure.reason.value, failure.message))
