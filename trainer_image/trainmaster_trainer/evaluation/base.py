"""An evaluator scores a model before and after training, at times when no engine is in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trainmaster.api.base import Json
from trainmaster_trainer.adapters.base import Adapter
from trainmaster_trainer.engines.base import COMPUTE_DTYPES
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.weights import InitialWeights
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.sampling.loading import load_for_inference


@dataclass(frozen=True)
class Weights:
    """The source's or the export's."""

    model: ModelDescription
    files: ModelFiles | None  # None for random ones
    adapter: Callable[[], Adapter | None]

    def load(self, results: Results, is_sharded: bool = False) -> Any:
        """As a `transformers` model in the run's precision. All ranks must call it."""
        world, dtype = results.world, COMPUTE_DTYPES[results.plan.precision]
        results.make_room()
        files = world.on_each_node(self.files.fetch_weights) if self.files else []
        adapter, shards, loaded = self.adapter(), world.size if is_sharded else 1, []

        def load() -> None:
            initial = InitialWeights(self.model, files, results.spec.training.seed, world.device)
            loaded.append(load_for_inference(self.model, initial, adapter, dtype, world.device, shards))

        world.on_every_rank(load)
        return loaded[0]


class Evaluator(ABC):
    """Called on every rank, and must return the same on all."""

    name: str  # a plural noun, for evaluation.json and for messages such as "There are no answers"
    deciding: Sequence[str] = ()  # the scores by which the user asked to have the model judged

    def key_parts(self, weights: object) -> Sequence[object]:
        """What the scores depend on, besides the run's identity. They are measured again when it changes."""
        return (weights,)

    @abstractmethod
    def measure(self, when: str, weights: Weights, key: str) -> Json:
        """A Measurement as JSON, to which it may add. `when` is "before" or "after". May raise Stopped or a Failure."""

    def reuse(self, when: str, stored: Json) -> Json:
        """What `measure` returned for this key, brought up to date."""
        return stored
