"""Measures a model on held-out rows, and says how sure a difference is."""
