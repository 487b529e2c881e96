"""Hands each version of the weights to the nodes' vLLM servers, which write answers while the ranks train."""

import os
import shutil
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path

from trainmaster.api.report import ROLLOUTS_VARIABLE
from trainmaster.api.units import seconds
from trainmaster.planning.rollouts import VLLM_MEMORY_SHARE, VLLM_RANKS, syncs_adapters
from trainmaster_trainer.engines.base import COMPUTE_DTYPES, PolicyEngine
from trainmaster_trainer.output.export import write_description, write_model
from trainmaster_trainer.output.results import Results
from trainmaster_trainer.rl.rollouts import Rollouts, in_order, share_of
from trainmaster_trainer.rl.vllm.server import Server, Weights, start_keeper
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.channel import SCRATCH_VARIABLE
from trainmaster_trainer.runtime.stopping import Stopped, StopRequest
from trainmaster_trainer.sampling.base import Answer, Request
from trainmaster_trainer.storage.paths import StoragePath


class VllmRollouts:
    is_trainers_own = False

    def __init__(
        self, results: Results, engine: PolicyEngine, source: list[Path], stops: list[int], stop: StopRequest
    ) -> None:
        """`source`: the files of the frozen weights."""
        spec, self._world = results.spec, results.world
        assert spec.grpo
        self._results, self._engine, self._stops, self._stop, self.lag = (
            results,
            engine,
            stops,
            stop,
            spec.grpo.rollouts.max_lag,
        )
        self._dtype = COMPUTE_DTYPES[results.plan.precision]
        self._folder = Path(os.environ.get(ROLLOUTS_VARIABLE) or Path(os.environ[SCRATCH_VARIABLE], "rollouts"))
        # lora.from may bring more than vLLM can add to the source.
        self._sends_adapters = syncs_adapters(spec) and getattr(results.adapter, "is_plain", False)
        self._thread, self._notes = futures.ThreadPoolExecutor(1, thread_name_prefix="rollouts"), list[str]()
        self._written: Weights | None = None
        self._served: Weights | None = None
        self._server: Server | None = None
        self._world.on_each_node(lambda: self._open(source))

    def _open(self, source: list[Path]) -> None:
        results, resources = self._results, self._results.spec.resources
        for earlier in self._folder.glob("weights-*"):
            shutil.rmtree(earlier)
        self._folder.mkdir(exist_ok=True)
        base = self._folder / "weights-base" if self._sends_adapters else None
        if base:
            base.mkdir()
            for file in (*source, *source[0].parent.glob("model.safetensors.index.json")):
                (base / file.name).symlink_to(file)
            write_description(base, results.model, self._dtype)
        patience = seconds(results.spec.run_policy.stall_timeout) / 2
        self._server = Server(self._folder, base, self._options(), patience, self._notes.append)
        if ROLLOUTS_VARIABLE not in os.environ:
            start_keeper(self._folder, resources.ranks_per_node, resources.aside_per_node)

    def _options(self) -> list[str]:
        results, gpus = self._results, self._results.spec.resources.aside_per_node
        tensor = (results.plan.rollouts and results.plan.rollouts.tensor) or 1
        options = {
            "dtype": str(self._dtype).removeprefix("torch."),
            "max-model-len": results.model.sequence_length,
            "tensor-parallel-size": tensor,
            "data-parallel-size": max(1, gpus // tensor),
            # Without these it would sample with the model's own top-k, and report probabilities at temperature 1.
            "generation-config": "vllm",
            "logprobs-mode": "processed_logprobs",
            "uvicorn-log-level": "warning",
        }
        options |= {"gpu-memory-utilization": VLLM_MEMORY_SHARE} if gpus else {}
        flags = [f"--{name}={value}" for name, value in options.items()]
        if self._sends_adapters:
            rank = next(each for each in VLLM_RANKS if each >= getattr(results.adapter, "largest_rank", 0))
            flags += ["--enable-lora", f"--max-lora-rank={rank}"]
        return flags

    def _present_weights(self) -> Weights:
        name, results = f"v{self._engine.version}", self._results
        if self._written and self._written.name == name:
            return self._written
        self._written = weights = Weights(name, self._folder / f"weights-{name}")
        folder = StoragePath(str(weights.folder), str(weights.folder))
        if self._sends_adapters and (adapter := results.adapter):
            trained = self._engine.adapter_weights()
            self._world.on_each_node(lambda: adapter.write("adapter", folder.staging(), trained))
        else:
            write_model(folder, self._engine.weights(), results.model, self._dtype, self._world, on_each_node=True)
        return weights

    def start(self, requests: Sequence[Request], temperature: float) -> Callable[[], Rollouts]:
        weights, version, world = self._present_weights(), self._engine.version, self._world
        pending = self._thread.submit(self._answer, weights, requests, temperature)

        def wait() -> Rollouts:
            with liveness.doing("waiting"):  # the server is watched by its own limits
                while True:
                    futures.wait([pending], timeout=0.5)
                    is_waiting, must_stop = world.any(not pending.done(), self._stop.is_made)
                    if must_stop:
                        raise Stopped
                    for node, note in (each for own in world.gather(self._take_notes()) for each in own):
                        self._results.reporter.warn(f"On node {node}, {note}")
                    if not is_waiting:
                        return Rollouts(in_order(world.on_every_rank(pending.result)), version)

        return wait

    def _take_notes(self) -> list[tuple[int, str]]:
        return [(self._world.node, self._notes.pop(0)) for _ in range(len(self._notes))]

    def _answer(self, weights: Weights, requests: Sequence[Request], temperature: float) -> dict[int, list[Answer]]:
        """One batch after another, so the server never changes its weights in the middle of an answer."""
        if not self._server:
            return {}
        own = share_of(requests, self._world.node, self._world.nodes)
        answers = self._server.answers(weights, [requests[each] for each in own], temperature, self._stops)
        if self._served and self._served != weights:
            shutil.rmtree(self._served.folder)
        self._served = weights
        return dict(zip(own, answers, strict=True))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._server:
            self._server.close()
