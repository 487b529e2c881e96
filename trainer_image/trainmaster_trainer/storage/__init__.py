"""Folders, S3 and the hub, and the layout of an output folder."""
