"""Models with Mamba layers, whose fused kernels take two projections as plain matrices."""

from trainmaster_trainer.models.families.base import Family


class Mamba(Family):
    reads_weights_of = ("out_proj", "dt_proj")
