"""Finds a plan's engine, and checks that the image can run it."""

import importlib.util
import warnings
from collections.abc import Callable

import torch

from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster_trainer.engines.base import Engine, EngineInputs
from trainmaster_trainer.engines.fsdp2.engine import Fsdp2Engine
from trainmaster_trainer.engines.fsdp2.expert_parallel import can_split_experts
from trainmaster_trainer.runtime.world import World


def check_installed(plan: Plan) -> None:
    if plan.engine == "megatron" and importlib.util.find_spec("megatron") is None:
        raise Failure(
            Reason.INVALID_SPEC,
            "spec.parallelism.engine: megatron-core is not installed. "
            "Install Trainmaster's megatron extra, or use fsdp2.",
        )


def check_torch(spec: Spec, plan: Plan) -> None:
    if plan.expert > 1 and not can_split_experts():
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.parallelism.expert: torch {torch.__version__} cannot shard experts apart from their block. "
            "Use an image with torch 2.13 or later, or set this to 1.",
        )
    is_sharded = (ranks := plan.data_parallel * plan.context) > plan.replicate
    if spec.lora and spec.lora.quantize and is_sharded and torch.__version__.startswith("2.11."):
        raise Failure(
            Reason.INVALID_SPEC,
            "spec.lora.quantize: torch 2.11 cannot shard quantized weights. Use an image with torch 2.12 or later, "
            f"or keep them whole on each rank with parallelism.replicate: {ranks}.",
        )


def engine_for(plan: Plan, world: World) -> Callable[[EngineInputs], Engine]:
    if plan.engine == "fsdp2":
        return Fsdp2Engine
    check_installed(plan)
    # It warns of each optional library that is missing, and of its own use of torch.
    warnings.filterwarnings("ignore", module="megatron")
    from trainmaster_trainer.engines.megatron.engine import MegatronEngine, check_available

    check_available(plan.precision, world.on_gpu)
    return MegatronEngine
