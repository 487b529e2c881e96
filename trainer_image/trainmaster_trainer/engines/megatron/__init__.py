"""Megatron Core: its models, schedules, DDP, distributed optimizer and checkpoints."""

import torch

# Megatron names this as it is imported, and never calls it. Newer releases of torch do not have it.
vars(torch.jit).setdefault("script", lambda function: function)
