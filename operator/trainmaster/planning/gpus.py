"""The GPU catalogue."""

from dataclasses import dataclass

from trainmaster.api.placement import GpuType

_PCIE = 20e9


@dataclass(frozen=True)
class Card:
    products: tuple[str, ...]  # values of nvidia.com/gpu.product
    gke_names: tuple[str, ...]  # values of cloud.google.com/gke-accelerator
    mebibytes: int  # usable, which is less than the number in its name
    teraflops: int  # dense, in bf16 or else fp16
    link: float = _PCIE  # bytes a second that a collective gets between two cards of a node
    has_bf16: bool = True
    has_fp8: bool = True
    is_blackwell: bool = False


CARDS: dict[GpuType, Card] = {
    "a100-40gb": Card(
        ("NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB"), ("nvidia-tesla-a100",), 39_538, 312, 200e9, has_fp8=False
    ),
    "a100-80gb": Card(
        ("NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe"), ("nvidia-a100-80gb",), 81_000, 312, 200e9, has_fp8=False
    ),
    "h100-sxm": Card(("NVIDIA-H100-80GB-HBM3",), ("nvidia-h100-80gb", "nvidia-h100-mega-80gb"), 81_559, 989, 330e9),
    "h100-pcie": Card(("NVIDIA-H100-PCIe",), (), 81_559, 756),
    "h100-nvl": Card(("NVIDIA-H100-NVL",), (), 95_000, 835),
    "h200": Card(("NVIDIA-H200",), ("nvidia-h200-141gb",), 143_771, 989, 330e9),
    "b200": Card(("NVIDIA-B200",), ("nvidia-b200",), 182_000, 2250, 650e9, is_blackwell=True),
    "gb200": Card(("NVIDIA-GB200",), ("nvidia-gb200",), 188_000, 2500, 650e9, is_blackwell=True),
    "l40s": Card(("NVIDIA-L40S",), (), 45_776, 362),
    "l4": Card(("NVIDIA-L4",), ("nvidia-l4",), 22_888, 121),
    "a10g": Card(("NVIDIA-A10G",), (), 22_888, 70, has_fp8=False),
    "t4": Card(("Tesla-T4",), ("nvidia-tesla-t4",), 15_360, 65, has_bf16=False, has_fp8=False),
    "rtx-4090": Card(("NVIDIA-GeForce-RTX-4090",), (), 24_080, 165),
    "rtx-5090": Card(("NVIDIA-GeForce-RTX-5090",), (), 32_100, 209, is_blackwell=True),
    "rtx-a6000": Card(("NVIDIA-RTX-A6000",), (), 48_500, 155, has_fp8=False),
    "rtx-6000-ada": Card(("NVIDIA-RTX-6000-Ada-Generation",), (), 48_500, 364),
    "rtx-pro-6000": Card(
        tuple(
            f"NVIDIA-RTX-PRO-6000-Blackwell-{kind}-Edition" for kind in ("Server", "Workstation", "Max-Q-Workstation")
        ),
        ("nvidia-rtx-pro-6000",),
        97_200,
        438,
        is_blackwell=True,
    ),
}

# Karpenter's name for the cards that AWS has, and where two share a name, the size that tells them apart.
KARPENTER_NAMES: dict[GpuType, tuple[str, str | None]] = {
    "a100-40gb": ("a100", "40960"),
    "a100-80gb": ("a100", "81920"),
    "h100-sxm": ("h100", None),
    "h200": ("h200", None),
    "b200": ("b200", None),
    "gb200": ("gb200", None),
    "l40s": ("l40s", None),
    "l4": ("l4", None),
    "a10g": ("a10g", None),
    "t4": ("t4", None),
}


def card_named(name: str) -> Card | None:
    """By the name that the driver gives."""
    return next((card for card in CARDS.values() if name.replace(" ", "-") in card.products), None)
