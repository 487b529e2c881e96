"""Passes each step's metrics on: to metrics.jsonl and the trackers, to status, and to the pod's log."""

from dataclasses import dataclass

from trainmaster.api.spec import Spec
from trainmaster.planning.shapes import Shape
from trainmaster_trainer.data.batching import RankBatch
from trainmaster_trainer.engines.base import StepResult
from trainmaster_trainer.output.checkpoints import TrainerState
from trainmaster_trainer.output.metrics import MetricsLog
from trainmaster_trainer.runtime.channel import Reporter
from trainmaster_trainer.runtime.world import World
from trainmaster_trainer.training.throughput import Throughput


@dataclass
class ProgressLog:
    file: MetricsLog | None  # on rank 0
    throughput: Throughput
    max_steps: int
    world: World
    reporter: Reporter

    @classmethod
    def of(
        cls, file: MetricsLog | None, spec: Spec, shape: Shape | None, max_steps: int, world: World, reporter: Reporter
    ) -> "ProgressLog":
        return cls(file, Throughput(spec, shape, world), max_steps, world, reporter)

    def step(
        self, state: TrainerState, rank_batch: RankBatch, result: StepResult, rate: float, seconds: float, waited: float
    ) -> None:
        metrics = _besides_loss(result.metrics) | rank_batch.metrics
        self.throughput.note(rank_batch, seconds, waited - metrics.get("rolloutSeconds", 0))
        if self.file:
            line = {"step": state.step, "loss": result.loss, "learningRate": rate, "gradNorm": result.grad_norm}
            line |= {
                "tokens": sum(rank_batch.lengths),
                "computedTokens": rank_batch.computed.tokens,
                "seconds": seconds,
            }
            line |= metrics
            self.file.write(line | ({"lossScale": result.loss_scale} if result.loss_scale else {}))
        self._note(state, metrics)
        progress = self.reporter.report.progress
        assert progress
        mfu = f"  MFU {progress.mfu:.0%}" if progress.mfu else ""
        shown = {name: metrics[name] for name in ("reward", "completionLength", "entropy") if name in metrics}
        self.reporter.say(
            f"step {state.step}/{self.max_steps}  {_listed({'loss': result.loss} | shown)}  "
            f"{progress.tokens_per_second:,} tokens/s{mfu}  ETA {progress.eta}"
        )

    def validation(self, state: TrainerState, metrics: dict[str, float]) -> None:
        if self.file:
            self.file.add_to_step(state.step, prefixed("validation", metrics))
        self.reporter.say(f"step {state.step}  validation {_listed(metrics)}")
        self._note(state, prefixed("validation", _besides_loss(metrics)))

    def test(self, state: TrainerState, metrics: dict[str, float]) -> None:
        self.reporter.say(f"Test {_listed(metrics)}")
        self._note(state, prefixed("test", _besides_loss(metrics)))

    def _note(self, state: TrainerState, metrics: dict[str, float]) -> None:
        state.metrics = state.metrics | _scalars(metrics)
        self.report(state)

    def report(self, state: TrainerState) -> None:
        self.reporter.report.progress = state.progress(self.max_steps)
        self.throughput.fill_in(self.reporter.report.progress)
        self.reporter.send()

    def sync(self) -> None:
        self.world.on_leader(lambda: self.file.sync() if self.file else None)


def prefixed(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {prefix + name[0].upper() + name[1:]: value for name, value in metrics.items()}


def _besides_loss(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if name != "loss"}


def _scalars(metrics: dict[str, float]) -> dict[str, float]:
    """Lists, such as the experts' loads, go to metrics.jsonl alone."""
    return {name: value for name, value in metrics.items() if not isinstance(value, list)}


def _listed(metrics: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in _scalars(metrics).items())
