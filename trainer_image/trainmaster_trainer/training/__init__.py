"""The loop, with its schedule, evaluation and throughput."""
