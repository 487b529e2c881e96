"""Environment variables that suit a job's layout. A job's own `env` overrides them."""

from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster.planning.gpus import Card
from trainmaster.planning.layout import Layout, stated_layout


def tuning_variables(spec: Spec, plan: Plan) -> dict[str, str]:
    """Those that hold whichever layout the trainer chooses. It sets the others itself."""
    if not spec.resources.gpu:
        # Every step frees and allocates the same large tensors, and fresh pages from the kernel are slow.
        return {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "THP_MEM_ALLOC_ENABLE": "1"}
    certain = layout_variables(stated_layout(spec), None)
    return {
        "NCCL_DEBUG": "WARN",
        "NCCL_NVLS_ENABLE": "0",  # its buffers cost GPU memory
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",  # packed batches differ in size
    } | {name: value for name, value in (plan.variables or {}).items() if name in certain}


def layout_variables(layout: Layout, card: Card | None) -> dict[str, str]:
    """CUDA and NCCL read these once, as they start."""
    variables = {}
    if layout.engine == "megatron" and layout.tensor * layout.context > 1:
        # Before Blackwell, communication overlaps computation only if kernels start in the order of their launch.
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "32" if card and card.is_blackwell else "1"
    if layout.pipeline > 1:
        variables["NCCL_P2P_NET_CHUNKSIZE"] = "2097152"
    return variables
