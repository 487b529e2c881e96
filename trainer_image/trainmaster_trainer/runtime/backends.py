"""Which of torch's GPU kernels a process may use, whatever its image has set."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import attention


def use_safe_kernels() -> None:
    """For every process that runs a model, before it does."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    # NVIDIA's images turn TF32 on. It keeps 10 bits, too few for fp32 training, and for RoPE's positions in any.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False


@contextmanager
def cudnn_attention(enabled: bool) -> Iterator[None]:
    """It is the fastest where shapes repeat. It compiles a kernel for each new one, and decodes wrongly on a B200."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(enabled)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def _attention_and_gradient(device: torch.device) -> torch.Tensor:
    rolls = torch.Generator(device).manual_seed(0)
    rows = torch.randn(96, 4, 64, generator=rolls, device=device, dtype=torch.bfloat16, requires_grad=True)
    starts = torch.tensor([0, 32, 96], dtype=torch.int32, device=device)
    with torch.enable_grad():
        output = torch.ops.aten._flash_attention_forward(
            rows, rows[:, :2], rows[:, 2:], starts, starts, 64, 64, 0.0, True, False
        )[0]
    return torch.cat([output.detach(), *torch.autograd.grad(output, rows, rows.detach())]).float()


def use_flash_attention_3(device: torch.device) -> str | None:
    """On Hopper, if the image has it and it agrees with version 2. It has no dropout. Returns what is worth logging."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        return None
    if not importlib.util.find_spec("flash_attn_interface") or attention.current_flash_attention_impl():
        return None
    expected = _attention_and_gradient(device)
    try:
        attention.activate_flash_attention_impl("FA3")
        if (_attention_and_gradient(device) - expected).norm() <= 0.02 * expected.norm():
            return "Attention runs on FlashAttention-3."
        problem = "it gives other values than version 2"
    except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:  # built for another torch
        problem = f"{type(error).__name__}: {error}"
    if attention.current_flash_attention_impl():
        attention.restore_flash_attention_impl()
    return f"FlashAttention-3 is installed, but not used ({problem})."
