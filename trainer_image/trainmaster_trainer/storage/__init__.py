"""Folders, buckets and the hub, and the layout of an output folder."""
