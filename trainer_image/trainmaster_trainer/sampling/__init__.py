"""Writes answers with a model: for reinforcement learning, evaluation and `trainmaster generate`."""
