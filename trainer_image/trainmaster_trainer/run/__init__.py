"""One run, from a rank's assignment to its result. main.py shows the whole of it."""
