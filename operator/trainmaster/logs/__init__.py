"""A job's log, from its pods while they exist and from its output after that."""
