"""Images: decoding them, what a model's processor makes of them, and keeping a job's own."""
