"""The jobs of one file, in the order that their references ask for."""

import graphlib
from collections.abc import Sequence

from trainmaster.api.job import TrainingJob
from trainmaster.api.reasons import Failure, Reason
from trainmaster.reconcile.references import named_jobs


def in_order(jobs: Sequence[TrainingJob], only: str | None = None) -> list[TrainingJob]:
    """`only`: the one job that is wanted, which then comes last, after those that it needs. Raises a Failure."""
    by_name = {job.metadata.name: job for job in jobs}
    if only and only not in by_name:
        raise Failure(Reason.INVALID_SPEC, f"--job {only}: the file has no such job. It has {', '.join(by_name)}.")
    needs, wanted = dict[str, list[str]](), [only] if only else list(by_name)
    for name in wanted:
        for path, source in (named := named_jobs(by_name[name].spec.stated())).items():
            if source not in by_name:
                raise Failure(
                    Reason.INVALID_SPEC,
                    f"spec.{path}: job {name} names job://{source}, which is not in this file. Add it, or name the "
                    "folder that it wrote.",
                )
        needs[name] = list(named.values())
        wanted += (source for source in dict.fromkeys(needs[name]) if source not in wanted)
    outputs: dict[str, str] = {}
    for name in wanted:
        if (first := outputs.setdefault(by_name[name].spec.output.location.rstrip("/"), name)) != name:
            raise Failure(
                Reason.INVALID_SPEC, f"spec.output.location: jobs {first} and {name} have the same. Change one."
            )
    try:
        return [by_name[name] for name in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        circle = " -> ".join(reversed(error.args[1]))
        raise Failure(
            Reason.INVALID_SPEC, f"These jobs wait for each other: {circle}. Change one of their job:// names."
        ) from error
