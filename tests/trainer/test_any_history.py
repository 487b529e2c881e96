"""Seeded sequences of edits, kills, deletions of our files and additions of the user's."""

import json
import random
import shutil
import signal
from functools import partial

import pytest

from tests.support import hooks, reference
from tests.support.jobs import read_rows
from tests.support.marks import sampled

pytestmark = pytest.mark.slow
KILLS = [
    "training.trainer:Trainer.train_step",
    "output.checkpoints:commit",
    "output.checkpoints:discard",
    "output.export:write_tensors",
    "storage.paths:StoragePath.move_to",
    "storage.paths:StoragePath.write",
    "storage.paths:StoragePath.remove",
]
OURS = ["checkpoints", "checkpoints/*", "checkpoints/*/*", "cache", "cache/*/*", "run.json", "metrics.jsonl", "writers"]


def assert_record_agrees_with_the_log(folder):
    record, lines = json.loads((folder / "run.json").read_text()), read_rows(folder / "metrics.jsonl")
    assert [line["step"] for line in lines] == sorted({line["step"] for line in lines})
    assert not lines or lines[-1]["step"] == record["result"]["step"]
    for line in lines:
        entry = [entry for entry in record["history"] if entry["firstStep"] <= line["step"]][-1]
        assert line["learningRate"] == entry["spec"]["optimizer"]["learningRate"]


@pytest.mark.parametrize("seed", sampled(range(12), 0, 1))
def test_no_users_file_is_lost_a_model_always_exists_and_the_record_is_true(train, outputs, seed):
    rolls, folder, mine, has_model = random.Random(seed), outputs / "run", [], False
    for turn in range(10):
        settings = {
            "training": {"maxSteps": rolls.randint(max(1, turn - 1), 2 + turn)},
            "optimizer": {"learningRate": rolls.choice([1e-3, 2e-3, 3e-3])},
            "checkpoints": rolls.choice([{"enabled": False}, {"everySteps": 1}, {"keepLast": 1}]),
        }
        kill = partial(hooks.signal_at, rolls.choice(KILLS), rolls.randint(1, 3), signal.SIGKILL)
        result = train("run", hook=rolls.choice([None, kill]), expect=None, **settings)
        print(turn, settings, kill.args, result.reason, result.message)
        assert (
            result.reason in ("Completed", "Killed", "CheckpointCorrupt")
            or "new folder to train with" in result.message
        )
        assert all(file.read_text() == "mine" for file in mine)
        if result.reason == "Completed" and (folder / "metrics.jsonl").exists():
            assert_record_agrees_with_the_log(folder)
        if has_model := has_model or (folder / "model/trainmaster.json").exists():
            reference.load(folder / "model")

        places = [folder, *(path for path in sorted(folder.rglob("[!.]*")) if path.is_dir())]
        mine.append(rolls.choice([place for place in places if ".next" not in str(place)]) / f"notes-{turn}.txt")
        mine[-1].write_text("mine")
        if (found := sorted(folder.glob(rolls.choice(OURS)))) and has_model:
            print("deleting", doomed := rolls.choice(found))
            shutil.rmtree(doomed) if doomed.is_dir() else doomed.unlink()
            mine = [file for file in mine if file.exists()]
