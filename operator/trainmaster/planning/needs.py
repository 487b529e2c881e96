"""What a job needs besides its GPUs: host memory, disk and time to save."""

import math
from dataclasses import dataclass

from trainmaster.planning.memory import trained_on_a_rank
from trainmaster.planning.workload import Choice, Workload

GPU_PROCESS_BYTES = 4 << 30  # torch with CUDA's libraries, the compiler's workers, and a spare process
_EXPORT_FILE_BYTES = 4e9
WRITE_BYTES_PER_SECOND = 500e6  # assumed of each node's way to the output


@dataclass(frozen=True)
class Needs:
    checkpoint_bytes: float
    disk_bytes: float
    host_bytes: float  # of each node
    pinned_bytes: float  # of those
    save_seconds: float


def _offloaded_bytes(work: Workload, choice: Choice) -> float:
    state = work.optimizer_bytes * trained_on_a_rank(work, choice.layout) if choice.offload_optimizer else 0
    if choice.recomputation != "offloaded":
        return state
    block_input = math.ceil(work.tokens_per_micro_batch(choice) * work.shape.hidden * work.number_bytes)
    return state + (work.shape.layers << (block_input - 1).bit_length())  # torch pins powers of two


def needs_of(work: Workload, choice: Choice, rank_bytes: float) -> Needs:
    spec, resources, policy = work.spec, work.spec.resources, work.spec.checkpoints
    # Megatron stores the model in its own format besides the fp32 masters.
    per_parameter = 4 + work.optimizer_bytes + (work.number_bytes if choice.layout.engine == "megatron" else 0)
    checkpoint = per_parameter * work.trained_parameters * policy.enabled
    exports_model = spec.writes_whole_model
    export = work.number_bytes * work.shape.parameters * exports_model
    export += 4 * work.trained_parameters * spec.freezes_model
    # A new checkpoint is whole before the oldest one goes.
    disk = checkpoint * (policy.keep_last + max(policy.keep_best, spec.output.export == "best") + 1) + export
    # A save passes through host memory. FSDP2 pins its copy, and keeps it from save to save.
    layout, staged, pinned = choice.layout, 0.0, 0.0
    if policy.enabled and layout.engine == "megatron":
        # All ranks share out the optimizer's tensors. The model's are written by its first replica.
        nodes_of_a_replica = max(1, resources.nodes / work.data_parallel(layout))
        staged = work.trained_parameters * (12 / resources.nodes + work.number_bytes / nodes_of_a_replica)
    elif policy.enabled and policy.background:
        staged = resources.ranks_per_node * trained_on_a_rank(work, layout) * per_parameter
        pinned = staged if resources.gpu else 0.0
    processes = resources.ranks_per_node * GPU_PROCESS_BYTES if resources.gpu else rank_bytes
    offloaded = resources.ranks_per_node * _offloaded_bytes(work, choice) if resources.gpu else 0
    host = processes + staged + offloaded + min(export, _EXPORT_FILE_BYTES)
    return Needs(checkpoint, disk, host, pinned + offloaded, checkpoint / resources.nodes / WRITE_BYTES_PER_SECOND)
