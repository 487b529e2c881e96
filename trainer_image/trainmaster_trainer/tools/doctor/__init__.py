"""`trainmaster doctor`: whether this machine's GPUs train as the plain path does."""
