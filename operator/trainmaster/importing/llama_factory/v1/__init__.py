"""Translates the configs of LLaMA-Factory's v1 trainer, which has other keys and other defaults."""
