"""The optimizers of the FSDP2 engine. Their state is sharded as the weights are, so any layout can load it."""
