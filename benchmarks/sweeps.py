"""Eight LoRA trials on SmolLM2-135M as one sweep, and as separate runs. Times are of whole commands."""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.common import print_table, read_rows, train, write_rows
from trainmaster.api.base import Json
from trainmaster_trainer.evaluation.intervals import Measurement, change

RATES = [2e-5, 5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3]


def timed(folder: Path, spec: Json) -> tuple[float, Measurement]:
    started = time.perf_counter()
    train(folder, spec)
    scores = json.loads((folder / "output/evaluation.json").read_text())
    return time.perf_counter() - started, Measurement.model_validate(scores["measured"]["after.validation"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="SQuAD rows")
    parser.add_argument("validation", type=Path, help="SQuAD rows of other articles")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--held-out", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, data = Path(name), {}
        for role, count in (("train", 4 * arguments.steps), ("validation", arguments.held_out)):
            rows = sorted(read_rows(getattr(arguments, role)), key=lambda row: len(row["context"]))
            data[role] = [{"source": write_rows(folder / f"{role}.jsonl", rows[: 2 * count : 2])}]
        spec = {"model": {"source": "hf://HuggingFaceTB/SmolLM2-135M"}, "lora": {}, "data": data}
        spec |= {"training": {"maxSteps": arguments.steps, "globalBatchSize": 4}}
        seconds, winner = timed(folder / "sweep", spec | {"sweep": {"parameters": {"optimizer.learningRate": RATES}}})
        chosen = RATES[json.loads((folder / "sweep/output/sweep.json").read_text())["best"]]
        alone = {rate: timed(folder / str(rate), spec | {"optimizer": {"learningRate": rate}}) for rate in RATES}
    best, total = min(RATES, key=lambda rate: alone[rate][1].scores["loss"]), sum(each[0] for each in alone.values())
    gap = change("loss", alone[best][1], winner)
    table = [("Eight separate runs", total, best, alone[best][1]), ("One sweep", seconds, chosen, winner)]
    print_table(
        [
            {"": label, "Time": f"{took:.0f} s", "Best learning rate": rate, "Its loss": f"{own.scores['loss']:.4f}"}
            for label, took, rate, own in table
        ],
        "torch",
    )
    print(
        f"The sweep takes {seconds / total:.0%} of the time. Its loss less the best: {gap.low:+.3f} to {gap.high:+.3f}"
    )


if __name__ == "__main__":
    main()
