"""Reinforcement learning: batches made of the model's own answers and their rewards."""
