"""`trainmaster preview`. It takes the path that training takes, so what it shows is what is trained on."""

import tempfile
from functools import partial
from pathlib import Path

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.spec import Spec
from trainmaster.planning.ineffective import ineffective_fields
from trainmaster.planning.layout import check_model
from trainmaster.planning.templates import check_prompt_learning
from trainmaster_trainer.data.order import Joined
from trainmaster_trainer.data.overlong import LengthLimit
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.run.inputs import Input
from trainmaster_trainer.run.locating import find_identity
from trainmaster_trainer.run.reading import datasets_of, fit_model, load_input, split_rows, warnings_of
from trainmaster_trainer.run.tasks import TASKS
from trainmaster_trainer.storage.digests import Stamps
from trainmaster_trainer.tasks.base import Task
from trainmaster_trainer.tasks.blocks import prepare_here
from trainmaster_trainer.tools.data_statistics import length_statistics, sharing
from trainmaster_trainer.tools.segments import show_example


def preview(spec: Spec, volumes: dict[str, str], count: int) -> Json:
    if spec.data.mock:
        raise Failure(Reason.INVALID_SPEC, "spec.data.mock: random tokens have no text to show.")
    identity = find_identity(spec, volumes, {}, Stamps())
    model = identity.describe(spec)
    check_prompt_learning(spec, model.length_limit)
    check_model(spec, model.shape)
    task = TASKS[spec.task].rows(spec, model)
    identity.describe_reference(spec, model)
    with tempfile.TemporaryDirectory(prefix="trainmaster-") as scratch:

        def tokenize(item: Input, own: Task) -> tuple[Path, Tally]:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            return folder, prepare_here(own, item.entry, item.source, folder)

        loaded = [
            load_input(item, task, LengthLimit.of(spec, model), partial(tokenize, item)) for item in identity.inputs
        ]
        train, has_all = Joined(datasets_of(loaded, "train")), all(each.dataset is not None for each in loaded)
        model = fit_model(spec, task, model, loaded) if len(train) else model
        splits = split_rows(spec, loaded, lambda pick: pick()) if has_all else None
        own, total = [each for each in loaded if each.item.role == "train"], Tally()
        for each in own:
            total.add(each.tally)
        examples = [
            show_example(example, spec, model) | {"source": each.item.entry.source}
            for each in own
            for index in range(min(count, len(each.dataset or ())))
            for example in each.dataset.group(index, 0)
        ]
        return {
            "examples": examples,
            **total.counts.model_dump(),
            "dropReasons": {reason: each.count for reason, each in total.drops.items()},
            "unusedColumns": list(dict.fromkeys(name for each in own for name in each.tally.unused_columns)),
            "leftOut": {name: why for each in own for name, why in each.item.left_out.items()},
            "warnings": ineffective_fields(spec) + warnings_of(loaded, splits),
            "sequenceLength": model.sequence_length,
            **length_statistics(train, model.writes_text),
            **sharing(spec, model, train),
        }
