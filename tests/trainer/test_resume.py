import json
import shutil
import signal
from functools import partial

import pytest
import torch

from tests.support import hooks, reference
from tests.support.jobs import read_rows, write_rows

pytestmark = pytest.mark.slow


def assert_same_run(result, unbroken):
    for key in ("step", "loss", "gradNorm", "learningRate", "tokens", "validationLoss"):
        assert result.column(key) == unbroken.column(key), key
    torch.testing.assert_close(result.weights, unbroken.weights, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed"])
def test_stops_within_and_at_the_end_of_an_epoch_change_nothing(train, precision):
    """With dropout on. An epoch is three steps."""
    settings = {
        "ranks": 2,
        "model": {"source": "pvc://data/gpt2", "config": {"resid_pdrop": 0.1, "attn_pdrop": 0.1}},
        "training": {"maxSteps": 7, "globalBatchSize": 24, "precision": precision},
        "optimizer": {"schedule": "cosine", "warmupSteps": 2},
    }
    for steps, reached in ((2, 2), (1, 3)):
        stopped = train("broken", hook=partial(hooks.stop_during_step, steps, rank=1), expect="Preempted", **settings)
        assert stopped.report.checkpoints.latest.step == reached
    assert_same_run(train("broken", **settings), train(**settings))


def test_tied_embeddings_stay_tied_across_a_resume_on_another_number_of_ranks(train):
    train("run", ranks=2, training={"maxSteps": 2})
    resumed = train("run", ranks=1)
    assert resumed.losses == pytest.approx(train().losses, abs=1e-4)
    model, _ = reference.load(resumed.folder / "model")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "lm_head.weight" not in resumed.weights


def test_a_kill_in_the_middle_of_a_save_costs_only_that_checkpoint(train):
    settings = {"checkpoints": {"everySteps": 1, "keepLast": 1}}
    kill = partial(hooks.signal_at, "output.checkpoints:commit", 3, signal.SIGKILL)
    assert train("run", hook=kill, expect="Killed", **settings).checkpoints == ["step-00000002-w1", "step-00000003-w1"]
    resumed = train("run", **settings)
    assert_same_run(resumed, train())
    assert resumed.checkpoints == ["step-00000004-w2"]


def test_a_checkpoint_with_a_short_file_is_passed_over(train):
    first = train("run", training={"maxSteps": 3}, checkpoints={"everySteps": 1})
    next((first.folder / "checkpoints" / first.checkpoints[-1]).glob("*.distcp")).write_bytes(b"cut")
    assert_same_run(train("run"), train())


def test_a_finished_run_succeeds_at_once(train):
    first = train("run")
    written = (first.folder / "model/model.safetensors").stat().st_mtime_ns
    again = train("run")
    assert (again.report.model, again.report.progress.step) == ("pvc://models/run/model", 4)
    assert (again.folder / "model/model.safetensors").stat().st_mtime_ns == written


def test_another_run_is_refused_and_touches_nothing(train, data, tmp_path):
    rows = read_rows(data / "train.jsonl")
    source = {"data": {"train": [{"source": write_rows(tmp_path / "rows.jsonl", rows)}]}}
    folder = train("run", **source).folder

    def snapshot():
        return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}

    before = snapshot()
    assert (
        "training.seed was 42 and is 7" in train("run", training={"seed": 7}, expect="OutputConflict", **source).message
    )
    write_rows(tmp_path / "rows.jsonl", rows[1:])
    assert "rows.jsonl" in train("run", expect="OutputConflict", **source).message
    assert snapshot() == before


def test_a_model_that_is_not_ours_is_not_overwritten(train, data, outputs):
    shutil.copytree(data / "gpt2", outputs / "run/model")
    assert "no run.json" in train("run", expect="OutputConflict").message


def test_a_newer_format_is_refused(train):
    record = train("run").folder / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"formatVersion": 99}))
    assert "newer image" in train("run", expect="OutputConflict").message


def test_checkpoints_by_time_and_none_at_all(train):
    assert len(train(checkpoints={"interval": "0s", "keepLast": 3}).checkpoints) == 3
    assert not (train(checkpoints={"enabled": False}).folder / "checkpoints").exists()


def test_a_large_model_is_exported_in_shards_that_load_again(train):
    sharded = train(hook=partial(hooks.set_constant, "output.export", "_SHARD_BYTES", 60_000), ranks=2)
    assert len(list((sharded.folder / "model").glob("*.safetensors"))) > 2
    whole, _ = reference.load(train(ranks=2).folder / "model")
    torch.testing.assert_close(reference.load(sharded.folder / "model")[0].state_dict(), whole.state_dict())
    assert train(model={"source": str(sharded.folder / "model")}).losses[0] < sharded.losses[0]


def test_tensorboard_has_the_losses(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = train()
    board = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(result.losses)


def flip_a_bit(checkpoint):
    file = next(checkpoint.glob("*.distcp"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def test_a_flipped_bit_is_noticed_and_with_no_intact_checkpoint_nothing_is_deleted(train):
    settings = {"training": {"maxSteps": 3}, "checkpoints": {"everySteps": 1}}
    older, newer = sorted((train("run", **settings).folder / "checkpoints").iterdir())
    flip_a_bit(newer)
    flip_a_bit(older)
    assert train("run", expect="CheckpointCorrupt").checkpoints == [older.name, newer.name]
    flip_a_bit(older)
    resumed = train("run")
    assert newer.name in resumed.report.warnings[0]
    assert_same_run(resumed, train())


@pytest.mark.parametrize(
    ("target", "call", "saved"),
    [
        ("engines.fsdp2.engine:Fsdp2Engine.evaluate", 19, 2),  # the baseline takes one for each of the 18 rows
        ("output.saving:Saver.start", 2, 2),
        ("training.trainer:Trainer.train_step", 3, 3),
    ],
    ids=["validation", "save", "step"],
)
def test_a_stop_for_one_rank_at_any_moment_keeps_every_finished_step(train, target, call, saved):
    settings = {
        "ranks": 2,
        "data": {"validation": [{"source": "pvc://data/train.jsonl"}], "allowOverlap": True},
        "evaluation": {"everySteps": 2, "maxExamples": 18},
        "checkpoints": {"everySteps": 1},
    }
    stopped = train("run", hook=partial(hooks.signal_at, target, call, rank=1), expect="Preempted", **settings)
    assert stopped.report.checkpoints.latest.step == len(stopped.losses) == saved
    resumed = train("run", **settings)
    assert_same_run(resumed, train(**settings))
    assert resumed.report.lost_steps == 0


@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
def test_steps_that_are_taken_during_a_save_do_not_reach_it(train, engine):
    settings = {"parallelism": {"engine": engine}, "checkpoints": {"everySteps": 2}}
    slow_disk = partial(hooks.sleep_at, "output.saving:Saver.finish_writing", 1, 1.5)
    first = train("run", hook=slow_disk, **settings)
    for name in ("model", f"checkpoints/{first.checkpoints[-1]}"):
        shutil.rmtree(first.folder / name)
    assert_same_run(train("run", **settings), train(parallelism={"engine": engine}))


def test_a_writer_that_has_been_replaced_commits_and_prunes_nothing(train):
    first = train("run", training={"maxSteps": 2}, checkpoints={"keepLast": 1})
    successor = partial(hooks.create_at, "output.saving:Saver.start", 1, first.folder / "writers/3")
    stale = train("run", hook=successor, checkpoints={"keepLast": 1}, expect="OutputConflict")
    assert stale.checkpoints == ["step-00000002-w1"]
