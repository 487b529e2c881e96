"""Learned prompts: virtual tokens in front of a frozen model."""
