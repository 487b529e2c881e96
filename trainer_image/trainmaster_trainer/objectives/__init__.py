"""The losses. They read a model through ModelOutputs, and know no engine."""
