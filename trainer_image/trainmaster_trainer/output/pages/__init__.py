"""What people read of a run: its report, its model card, and comparisons. No torch."""
