"""Writes answers with a model, for evaluation and for `trainmaster generate`."""
