"""`trainmaster init`: from a data set to a manifest."""
