"""The sizes of an architecture for which there is no formula, as measured on a model without memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from trainmaster.api.base import Json, Record
from trainmaster.planning.shapes import Matrices, Shape

# What a block holds for the backward pass in three ways to run it, and its largest single tensor.
Held = Literal["eager", "compiled", "selective", "widest"]
PerToken = tuple[float, float]  # 16-bit numbers for each token, and for each token of its example besides


class Measurement(Record):
    blocks: int
    hidden: int
    vocabulary: int
    tied: bool
    in_blocks: int
    largest_block: int
    outside_blocks: int
    towers: int
    matrices: dict[str, Matrices]  # over all blocks
    expert_matrices: dict[str, Matrices]
    experts: int  # in a layer
    active_share: float  # of those
    packs: bool
    average: dict[Held, PerToken]
    fullest: dict[Held, PerToken]


@dataclass(frozen=True)
class MeasuredShape(Shape):
    measurement: Measurement

    @classmethod
    def from_measurement(cls, config: Json, measurement: Measurement) -> "MeasuredShape":
        """`config` is the text model's."""
        known, hidden = Shape.of(config), measurement.hidden
        inner = (known.ffn, known.heads, known.kv_heads) if known else (hidden, 1, 1)
        return cls(
            config["model_type"], measurement.blocks, hidden, *inner, measurement.vocabulary, config, measurement
        )

    def held(self, what: Held, length: int, in_fullest_block: bool = False) -> float:
        constant, growing = (self.measurement.fullest if in_fullest_block else self.measurement.average)[what]
        return constant + growing * length

    def _in_a_block(self, matrices: dict[str, Matrices]) -> dict[str, Matrices]:
        return {name: Matrices(*(value / self.layers for value in sums)) for name, sums in matrices.items()}

    @property
    def understood(self) -> bool:
        return True

    @cached_property
    def tied(self) -> bool:
        return self.measurement.tied

    @cached_property
    def has_dropout(self) -> bool:
        return False  # its masks are in the measurement

    @cached_property
    def matrices(self) -> dict[str, Matrices]:
        return self._in_a_block(self.measurement.matrices)

    @property
    def experts(self) -> int:
        return self.measurement.experts

    @property
    def packs(self) -> bool:
        return self.measurement.packs

    @cached_property
    def expert_matrices(self) -> dict[str, Matrices]:
        return self._in_a_block(self.measurement.expert_matrices)

    @cached_property
    def block_matrices(self) -> int:
        return self.measurement.in_blocks // self.layers

    @cached_property
    def block_vectors(self) -> int:
        return 0

    @cached_property
    def active_matrices(self) -> float:
        experts = sum(each.size for each in self.expert_matrices.values())
        return self.block_matrices - experts * (1 - self.measurement.active_share)

    @property
    def largest_block(self) -> int:
        return self.measurement.largest_block

    @cached_property
    def outside_blocks(self) -> int:
        return self.measurement.outside_blocks

    @property
    def towers(self) -> int:
        return self.measurement.towers

    @property
    def parameters(self) -> int:
        return self.measurement.in_blocks + self.outside_blocks + self.towers
