"""What a finished run leaves: a model, an adapter, or both."""

from dataclasses import dataclass
from functools import partial

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Outcome, Plan
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.base import Adapter, Tensors
from trainmaster_trainer.channel import Reporter
from trainmaster_trainer.engines.base import COMPUTE_DTYPES, Engine
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.checkpoints import CheckpointStore, LoopState
from trainmaster_trainer.output.export import write_model
from trainmaster_trainer.output.folder import OutputFolder, read_commit
from trainmaster_trainer.storage import Place
from trainmaster_trainer.world import World


@dataclass(frozen=True)
class Results:
    spec: Spec
    plan: Plan
    model: ModelDescription
    adapter: Adapter | None
    output: OutputFolder
    checkpoints: CheckpointStore
    world: World
    reporter: Reporter

    @property
    def _writes_whole_model(self) -> bool:
        return self.adapter is None or self.adapter.merges

    @property
    def _folders(self) -> list[str]:
        """The last is the one that status names."""
        return [*(self.adapter.folders if self.adapter else ()), *(["model"] if self._writes_whole_model else [])]

    def find(self) -> LoopState | None:
        """The state at which all that this spec asks for was written, if it was."""
        records = self.world.on_leader(lambda: [read_commit(self.output.root / name) for name in self._folders])
        if not all(record and record["export"] == self.spec.output.export for record in records):
            return None
        return min((LoopState.model_validate(record) for record in records), key=lambda state: state.step)

    def choose_weights(self, engine: Engine, state: LoopState) -> int:
        """Puts the weights to export into the engine, and returns their step."""
        best = self.checkpoints.best if self.spec.output.export == "best" else None
        if best is None or best.state.step == state.step:
            return state.step
        if not self.checkpoints.is_intact(best):
            raise Failure(
                Reason.CHECKPOINT_CORRUPT,
                f"The best checkpoint, {best.folder.location}, is damaged. Restore it, or set output.export to last.",
            )
        self.reporter.say(f"Exporting step {best.state.step}, whose validation loss was the lowest")
        engine.load(best.folder)
        return best.state.step

    def write(self, engine: Engine, state: LoopState, weights_step: int) -> None:
        record = state.to_json() | {"export": self.spec.output.export, "weightsStep": weights_step}
        trained = engine.adapter_weights() if self.adapter else {}
        for name in self._folders:
            with self.output.rewriting(name, record, self.world) as folder:
                if name == "model" and self._writes_whole_model:
                    write_model(folder, engine.weights(), self.model, COMPUTE_DTYPES[self.plan.precision], self.world)
                else:
                    self.world.on_leader(partial(self._write_adapter, folder, trained))

    def _write_adapter(self, folder: Place, trained: Tensors) -> None:
        assert self.adapter
        self.adapter.write(folder.name, folder.staging(), trained)

    def completed(self, state: LoopState) -> Outcome:
        folder, progress = self.output.root / self._folders[-1], self.reporter.report.progress
        pace: Json = {"progress": progress.to_json()} if progress and progress.step_seconds is not None else {}
        pace |= {"warnings": self.reporter.report.warnings or []} if pace else {}
        self.world.on_leader(lambda: self.output.add_to_run({"result": state.to_json()} | pace))
        self.reporter.report.model = folder.location
        early = f"Stopped early, after step {state.step}. " if progress and state.step < progress.max_steps else ""
        return Outcome.of(Reason.COMPLETED, f"{early}The {folder.name} is in {folder.location}.")
