"""One optimizer step through Megatron's schedules."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.batching import Batching, RankBatch
from trainmaster_trainer.engines.base import EngineInputs, PendingSave
from trainmaster_trainer.engines.megatron.config import transformer_config
from trainmaster_trainer.engines.megatron.conversion import Converter
from trainmaster_trainer.engines.megatron.cpu import redirect_cuda_to_cpu
from trainmaster_trainer.engines.megatron.feeding import Feed, Feeder
from trainmaster_trainer.engines.megatron.models import build_stage
from trainmaster_trainer.engines.megatron.optimizer import DistributedAdamW
from trainmaster_trainer.engines.megatron.saving import pending_save, use_a_plain_results_queue
from trainmaster_trainer.engines.stepping import SteppingEngine
from trainmaster_trainer.objectives.base import Factors, as_sums
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.runtime.seeds import derive_seed
from trainmaster_trainer.storage.paths import StoragePath


def uses_transformer_engine(on_gpu: bool) -> bool:
    return on_gpu and gpt_layer_specs.HAVE_TE


def check_available(precision: str, on_gpu: bool) -> None:
    if precision == "fp8-mixed" and not uses_transformer_engine(on_gpu):
        raise Failure(
            Reason.INVALID_SPEC,
            "spec.training.precision: fp8-mixed on megatron needs Transformer Engine, which this image lacks. "
            "Build the trainer image on its default base, or use bf16-mixed.",
        )


@functools.lru_cache(maxsize=1)
def _make_groups(tensor: int, pipeline: int, virtual_pipeline: int | None, context: int) -> None:
    """A sweep's next trial keeps them, if it has the same layout."""
    if parallel_state.is_initialized():
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tensor, pipeline, virtual_pipeline, context_parallel_size=context)


class MegatronEngine(SteppingEngine):
    def __init__(self, inputs: EngineInputs) -> None:
        super().__init__(inputs)
        plan, world, model = inputs.plan, inputs.world, inputs.model
        if not world.on_gpu:
            redirect_cuda_to_cpu()
        torch._dynamo.config.disable = not inputs.compiled
        has_engine = uses_transformer_engine(world.on_gpu)
        config = transformer_config(inputs, has_engine)
        _make_groups(plan.tensor, plan.pipeline, config.virtual_pipeline_model_parallel_size, plan.context)
        self._splits_sequence = plan.sequence
        self._arrange_batches(inputs)
        self._seed(0)

        numbers = list(range(plan.virtual_pipeline)) if plan.virtual_pipeline > 1 else [None]
        self._stages = [build_stage(inputs, config, number, has_engine, self._feeder.as_pack) for number in numbers]
        self._converter = Converter(self._stages, model.skeleton())
        if inputs.weights:
            self._converter.load(inputs.weights)
        self._chunks = self._data_parallel(config)
        self._optimizer = DistributedAdamW(self._chunks, inputs.spec.optimizer, inputs.dtype)
        if inputs.checkpoint:
            self.load(inputs.checkpoint)

    def _arrange_batches(self, inputs: EngineInputs) -> None:
        plan, length = inputs.plan, inputs.model.sequence_length
        # Pre-training's sequences fill their rows, so there is nothing to pack.
        packed = (
            inputs.spec.training.packing is not False and not inputs.spec.kind.reads_documents and plan.context == 1
        )
        self.batching = Batching(
            parallel_state.get_data_parallel_rank(),
            plan.data_parallel,
            plan.micro_batch_size,
            length,
            packed,
            micro_batch_multiple=plan.pipeline if plan.virtual_pipeline > 1 else 1,
        )
        splits = (plan.tensor if plan.sequence else 1) * (2 * plan.context if plan.context > 1 else 1)
        self._feeder = Feeder(
            as_pack=packed or inputs.model.is_encoder,
            sequence_length=length,
            width_multiple=splits * (16 if plan.precision == "fp8-mixed" else 1),
            context_rank=parallel_state.get_context_parallel_rank(),
            context_size=plan.context,
            device=inputs.world.device,
            kernel=inputs.kernel,
        )

    def _data_parallel(self, config: Any) -> list[Any]:
        settings = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=True, overlap_grad_reduce=self._world.on_gpu
        )
        chunks = [
            DistributedDataParallel(config, settings, stage, disable_bucketing=number > 0)
            for number, stage in enumerate(self._stages)
        ]
        # Given a count of tokens, it would wait for the GPU to divide by it. The loss brings its own factor.
        config.finalize_model_grads_func = lambda model, _, **options: finalize_model_grads(model, None, **options)
        config.no_sync_func = [chunk.no_sync for chunk in chunks] if len(chunks) > 1 else chunks[0].no_sync
        return chunks

    def _seed(self, seed: int) -> None:
        """Ranks that hold the same activations must drop the same ones, and no others may."""
        place = (
            parallel_state.get_data_parallel_rank(with_context_parallel=True),
            parallel_state.get_pipeline_model_parallel_rank(),
            parallel_state.get_tensor_model_parallel_rank() if self._splits_sequence else 0,
        )
        tensor_parallel.model_parallel_cuda_manual_seed(derive_seed(seed, *place) >> 8)

    def _run(self, rank_batch: RankBatch, factors: Factors, training: bool) -> list[torch.Tensor]:
        """On the last stage, each micro-batch's loss followed by the objective's sums. On the others, nothing."""
        rows, width = self._feeder.frame(rank_batch.micro_batches)
        feeds = [self._feeder.feed(batch, rows, width) for batch in rank_batch.micro_batches]

        def forward(remaining: Iterator[Feed], chunk: Any) -> tuple[torch.Tensor, Callable[[torch.Tensor], Any]]:
            liveness.tick()
            feed = next(remaining)
            result = chunk(feed, lambda outputs: self.objective.loss(outputs, feed, factors))
            output, sums = (result[0], as_sums(*result)) if isinstance(result, tuple) else (result, None)
            return output, lambda loss: (loss, torch.zeros((), dtype=torch.int), sums)

        for chunk in self._chunks:
            chunk.train(training)
        with torch.set_grad_enabled(training):
            return get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=[iter(feeds) for _ in self._chunks],
                model=self._chunks,
                num_microbatches=len(feeds),
                seq_length=width,
                micro_batch_size=rows,
                forward_only=not training,
            )

    def _totals(self, results: list[torch.Tensor], squared_norm: torch.Tensor | float = 0.0) -> list[float]:
        """Over all ranks: the gradient's squared norm, the loss, and the objective's sums."""
        totals = torch.zeros(2 + self.objective.width, dtype=torch.float64, device=self._world.device)
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            for result in results:
                totals[1:] += result
        totals[:1] += squared_norm
        dist.all_reduce(totals)
        return totals.tolist()

    def _accumulate(self, rank_batch: RankBatch, factors: Factors, seed: int) -> tuple[float, float, list[float]]:
        self._seed(seed)
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
        self._optimizer.megatron.zero_grad()
        results = self._run(rank_batch, factors, training=True)
        squared_norm, loss, *sums = self._totals(results, self._optimizer.squared_gradient_norm())
        return loss, math.sqrt(squared_norm), sums

    def apply_update(self, learning_rate: float, gradient_factor: float) -> None:
        self._optimizer.update(learning_rate, gradient_factor)

    def _evaluate(self, rank_batch: RankBatch, factors: Factors) -> list[float]:
        return self._totals(self._run(rank_batch, factors, training=False))[2:]

    def _state(self, loading: bool) -> dict[str, Any]:
        metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        state: dict[str, Any] = {
            # The objects are Transformer Engine's FP8 histories, which our recipe does not use.
            f"model{number}": {
                name: value
                for name, value in stage.sharded_state_dict(metadata=metadata).items()
                if not isinstance(value, ShardedObject)
            }
            for number, stage in enumerate(self._stages)
        }
        return state | {"optimizer": self._optimizer.state(state, loading)}

    def save(self, folder: StoragePath, background: bool) -> PendingSave:
        use_a_plain_results_queue()
        state = self._state(loading=False) | {"loss_scale": self._scale.state()}
        request = dist_checkpointing.save(state, str(folder.staging()), async_sharded_save=True)
        return pending_save(request, needs_clone=background and not self._world.on_gpu)

    @torch.no_grad()
    def load(self, folder: StoragePath) -> None:
        state = dist_checkpointing.load(self._state(loading=True), str(self._world.on_each_node(folder.fetch)))
        for number, stage in enumerate(self._stages):
            for name, parameter in stage.named_parameters():
                parameter.copy_(state[f"model{number}"][name])
        self._optimizer.load(state["optimizer"])
        self._scale.restore(state["loss_scale"])

    def adapter_weights(self) -> dict[str, torch.Tensor]:
        return {}  # the planner allows no adapter on this engine

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._converter.export()
