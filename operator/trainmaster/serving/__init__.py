"""Renders what serves a job's result."""
