"""`trainmaster export`."""

import transformers

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.output.checkpoint_files import find_checkpoint
from trainmaster_trainer.run.exporting import export_checkpoint
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.storage.unpickling import restrict_unpickling


def export(location: str, step: int | None, to: str, merge: bool, volumes: dict[str, str]) -> str:
    transformers.logging.set_verbosity_error()
    restrict_unpickling()
    folder, target = find_checkpoint(locate(location, volumes), step), locate(to, volumes)
    if target.children() or (target.exists() and not target.is_folder()):
        raise Failure(Reason.OUTPUT_CONFLICT, f"--to: {target.location} is not empty. Name a new folder.")
    kind = export_checkpoint(folder, target, volumes, "model" if merge else None)
    return f"Wrote the {kind} of {folder.location} to {target.location}"
