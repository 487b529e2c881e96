"""A CUDA device that computes nothing. docs/gpu.md says what it can show."""
