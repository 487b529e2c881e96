"""What a finished run leaves: a model, an adapter, or both."""

from dataclasses import dataclass
from functools import partial

from trainmaster.api.base import Json
from trainmaster.api.reasons import Reason
from trainmaster.api.report import Commits, Outcome, Plan
from trainmaster.api.spec import Spec
from trainmaster_trainer.adapters.base import Adapter, Tensors
from trainmaster_trainer.engines.base import COMPUTE_DTYPES, Engine
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.checkpoints import CheckpointStore, TrainerState
from trainmaster_trainer.output.export import write_adapter, write_model
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.recorder import Recorder
from trainmaster_trainer.output.replacing import commit_digest, missing_from, read_export, replacing, retire
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.storage.layout import EXPORTS


@dataclass(frozen=True)
class Results:
    spec: Spec
    plan: Plan
    model: ModelDescription
    adapter: Adapter | None
    output: OutputFolder
    recorder: Recorder
    checkpoints: CheckpointStore
    world: World
    reporter: Reporter
    frozen: Tensors | None = None  # the frozen weights, which a sweep keeps from one trial to the next

    @property
    def folders(self) -> list[str]:
        """The last is the one that status names."""
        if not self.spec.kind.trains:
            return []
        return [*(self.adapter.folders if self.adapter else ()), *(["model"] if self.spec.writes_whole_model else [])]

    @property
    def base_commit(self) -> str | None:
        model = self.spec.model
        return self.recorder.launch.pins.get(f"model {model.source}@{model.revision or 'main'}")

    def make_room(self) -> None:
        """Before another model is loaded."""
        if self.frozen:
            self.frozen.clear()

    def _markers(self) -> dict[str, Json]:
        """Of the exports whose weights are whole."""
        found = self.world.on_leader(lambda: {name: read_export(self.output.root / name) for name in EXPORTS})
        return {name: marker for name, marker in found.items() if marker}

    def exported_step(self) -> int:
        return max((marker["step"] for marker in self._markers().values()), default=0)

    def find(self) -> tuple[TrainerState, Json] | None:
        """The state at which all that this spec asks for was written, if it was, and its marker."""
        found = self._markers()
        markers = [found[name] for name in self.folders if name in found]
        fitting = [
            each for each in markers if each["export"] == self.spec.output.export and self.recorder.vouches_for(each)
        ]
        if len(fitting) < len(self.folders):
            return None
        oldest = min(fitting, key=lambda marker: marker["step"])
        return TrainerState.model_validate(oldest), oldest

    def missing_files(self) -> list[str]:
        folders = [self.output.root / name for name in self.folders]
        return self.world.on_leader(lambda: sorted(file for folder in folders for file in missing_from(folder)))

    def write(self, engine: Engine, state: TrainerState, weights_step: int) -> Json:
        """Returns what the markers say."""
        marker = state.to_json() | {"export": self.spec.output.export, "weightsStep": weights_step}
        trained, earlier = engine.adapter_weights() if self.adapter else {}, self._markers()
        for name in self.folders:
            with replacing(
                self.output,
                name,
                marker | {"run": self.recorder.for_a_marker().to_json()},
                self.world,
                self.reporter.warn,
            ) as folder:
                if name == "model" and self.spec.writes_whole_model:
                    dtype, tag = COMPUTE_DTYPES[self.plan.precision], f"-w{self.output.writer}" * (name in earlier)
                    write_model(folder, engine.weights(), self.model, dtype, self.world, tag)
                elif self.adapter:
                    self.world.on_leader(partial(write_adapter, folder, name, self.adapter, trained, self.model))
        return marker

    def completed(self, state: TrainerState, marker: Json) -> Outcome:
        for name, other in (markers := self._markers()).items():
            is_stale = other["weightsStep"] != marker["weightsStep"] or not self.recorder.vouches_for(other)
            if is_stale and name not in self.folders:
                self.world.on_leader(partial(retire, self.output, name, other, self.reporter.warn))
        folder, progress = self.output.root / self.folders[-1], self.reporter.report.progress
        record = self.recorder.record
        record.result = state.to_json() | {key: marker[key] for key in ("export", "weightsStep")}
        if progress and progress.step_seconds is not None:  # this launch has trained
            record.progress, record.warnings = progress.to_json(), self.reporter.report.warnings or []
        self.world.on_leader(self.recorder.write)
        self.reporter.report.model = folder.location
        digests = {name: commit_digest(markers[name]) for name in self.folders if name in markers}
        self.reporter.report.commits = Commits(**digests, base=self.base_commit)
        why = ": the rewards have risen, and no longer differ" if state.rewards and state.rewards.idle_steps else ""
        early = f"Stopped early, after step {state.step}{why}. " if progress and state.step < progress.max_steps else ""
        return Outcome.of(Reason.COMPLETED, f"{early}The {folder.name} is in {folder.location}.")
