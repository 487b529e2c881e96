"""A rank's entry point, and the steps from its assignment to a training loop."""
