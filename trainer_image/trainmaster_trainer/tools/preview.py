"""`trainmaster preview`. It takes the path that training takes, so what it shows is what is trained on."""

from trainmaster.api.base import Json
from trainmaster.api.spec import Spec
from trainmaster.planning.ineffective import ineffective_fields
from trainmaster_trainer.data.order import Joined
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.run.reading import datasets_of, main_role, warnings_of
from trainmaster_trainer.run.telling import with_its_task
from trainmaster_trainer.tools.data_statistics import class_counts, length_statistics, prompt_statistics, sharing
from trainmaster_trainer.tools.local_rows import rows_as_trained
from trainmaster_trainer.tools.segments import show_example


def preview(spec: Spec, volumes: dict[str, str], count: int) -> Json:
    spec = spec if spec.kind.trains else with_its_task(spec, volumes)
    with rows_as_trained(spec, volumes) as (model, loaded, splits):
        train = Joined(datasets_of(loaded, main_role(spec)))
        own, total = [each for each in loaded if each.item.role == main_role(spec)], Tally()
        for each in own:
            total.add(each.tally)
        examples = [
            show_example(example, spec, model)
            | {"source": each.item.entry.source}
            | ({"images": model.images.thumbnails(example.tokens)} if model.images else {})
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
            **(class_counts(spec, model, train) if len(train) else {}),
            **(
                prompt_statistics(train)
                if spec.scored_task == "grpo"
                else length_statistics(train, model.writes_text) | sharing(spec, model, train)
            ),
        }
