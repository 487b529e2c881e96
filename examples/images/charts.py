"""Draws bar charts, and writes questions about them: python examples/images/charts.py FOLDER [CHARTS]

The rows are made by this program, which a model wrote. No question can be answered without its picture.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")
QUESTIONS = ("Tallest bar?", "Shortest bar?", "First bar?", "Last bar?")


def write_charts(folder: Path, name: str, count: int, questions: int = len(QUESTIONS)) -> Path:
    """Returns the file of rows. Each name has charts of its own."""
    rolls, rows = random.Random(name), []
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        colours, heights = (
            rolls.sample(COLOURS, 4),
            [height + rolls.randint(0, 20) for height in rolls.sample((30, 90, 150, 210), 4)],
        )
        draw = ImageDraw.Draw(chart := Image.new("RGB", (256, 256), "white"))
        for place, (colour, height) in enumerate(zip(colours, heights, strict=True)):
            draw.rectangle((16 + 60 * place, 245 - height, 60 + 60 * place, 245), colour)
        chart.save(folder / (image := f"pictures/{name}-{number}.png"))
        places = (heights.index(max(heights)), heights.index(min(heights)), 0, 3)
        asked = [each % len(QUESTIONS) for each in range(number, number + questions)]
        rows += [{"image": image, "prompt": QUESTIONS[each], "completion": colours[places[each]]} for each in asked]
    (file := folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


if __name__ == "__main__":
    write_charts(Path(sys.argv[1]), "train", int(sys.argv[2]) if len(sys.argv) > 2 else 48)
    write_charts(Path(sys.argv[1]), "validation", 16)
