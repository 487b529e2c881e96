"""Scores answers: with our metrics, and with users' own functions in worker processes."""
