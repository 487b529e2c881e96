"""Reads the logs that an output has kept, for `trainmaster logs`: here, or as a pod that prints them."""

import itertools
import json
import sys

from trainmaster.api.kept_logs import KeptLog
from trainmaster.api.reasons import Failure
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.runtime.redaction import redact
from trainmaster_trainer.storage.kept_logs import read_logs
from trainmaster_trainer.storage.locations import locate

_MOST_PRINTED = 4 << 20  # the kubelet keeps only 10 MB of a pod's output


def logs(location: str, volumes: dict[str, str], node: int, job: str | None = None) -> list[KeptLog]:
    """`job`: a UID, to leave other jobs' logs out."""
    try:
        found = read_logs(locate(location, volumes), node)
    except Exception as error:
        raise name_failure(error) from error
    return [each for each in found if job is None or each.origin.job in (job, None)]


def main() -> None:
    """Its argument is those of `logs` and the first attempt that is wanted, as JSON."""
    *arguments, first = json.loads(sys.argv[1])
    try:
        found = [each for each in logs(*arguments) if each.origin.attempt >= first]
    except Failure as failure:
        sys.exit(redact(failure.message))
    printed = 0
    for _, of_attempt in itertools.groupby(found, key=lambda each: each.origin.attempt):
        text = "\n".join(each.model_dump_json() for each in of_attempt)
        if printed and printed + len(text) > _MOST_PRINTED:
            return  # the caller asks again for the rest
        printed += len(text)
        print(text)


if __name__ == "__main__":
    main()
