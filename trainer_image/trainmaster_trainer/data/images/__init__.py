"""Images in rows: where they are named, reading them, and laying them out in a micro-batch."""
