"""What a job's images cost in the vision tower. Their tokens in the text model are part of each example's length."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ImageLoad:
    """Known once the rows have been read."""

    count: int
    most_patches: int  # of one image, and the tower takes one at a time
    patches_per_row: float
    width: int  # of the tower
    ffn: int
    layers: int

    def held_numbers(self, is_trained: bool) -> float:
        """While the tower runs. A trained one is recomputed for one image at a time."""
        passing = 3 * self.ffn + 6 * self.width
        return self.most_patches * (passing + self.layers * (2 * self.ffn + 8 * self.width) * is_trained)

    def flops_per_row(self, parameters: int, is_trained: bool) -> float:
        return 2 * parameters * self.patches_per_row * (4 if is_trained else 1)
