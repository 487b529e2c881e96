"""Lays curves out for an inline SVG, in a size that does not grow with the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Points = Sequence[tuple[int, float]]
_MOST_POINTS = 400
_MOST_MARKS = 100


def thinned(points: Points, most: int = _MOST_POINTS) -> list[tuple[int, float]]:
    """Keeps each stretch's lowest and highest point, so that a spike stays visible."""
    if len(points) <= most:
        return list(points)
    size = math.ceil(2 * len(points) / most)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    kept = {pick(each, key=lambda point: point[1]) for each in stretches for pick in (min, max)}
    return sorted(kept | {points[0], points[-1]})


@dataclass(frozen=True)
class Curve:
    label: str
    colour: int
    points: list[tuple[float, float]]  # in hundredths of the plot, from its top left


@dataclass(frozen=True)
class Chart:
    title: str
    curves: list[Curve]
    marks: list[float]
    low: float
    high: float
    last_step: int

    @classmethod
    def of(cls, title: str, series: dict[str, Points], marks: Sequence[int] = ()) -> "Chart | None":
        drawn = {
            label: thinned([each for each in points if math.isfinite(each[1])]) for label, points in series.items()
        }
        if not (every := [point for points in drawn.values() for point in points]):
            return None
        last, low, high = max(1, max(every)[0]), min(value for _, value in every), max(value for _, value in every)

        def place(step: int, value: float) -> tuple[float, float]:
            return round(100 * step / last, 2), round(100 * (high - value) / (high - low) if high > low else 50, 2)

        curves = [
            Curve(label, number % 8, [place(*each) for each in points])
            for number, (label, points) in enumerate(drawn.items())
            if points
        ]
        return cls(
            title, curves, [place(step, low)[0] for step in marks[-_MOST_MARKS:] if step <= last], low, high, last
        )
