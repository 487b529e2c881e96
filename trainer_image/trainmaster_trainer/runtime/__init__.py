"""Process groups, the channel to the supervisor, liveness, failure names and redaction."""
