"""Answers from a vLLM server on each node."""
