"""Learned prompts. `PromptedModel` is the public way to use them."""

from trainmaster_trainer.adapters.prompts.model import PromptedModel

__all__ = ["PromptedModel"]
