"""The trainer deletes only what it wrote, always leaves a model, and records what really happened."""

import json
import shutil
import signal
from functools import partial

import pytest
import torch

from tests.support import hooks, reference
from tests.support.jobs import read_rows, write_rows
from tests.trainer.test_resume import assert_same_run

pytestmark = pytest.mark.slow
HALF = {"training": {"maxSteps": 2}}


def record(result):
    return json.loads((result.folder / "run.json").read_text())


def warned(result):
    return " ".join(result.report.warnings or ())


@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
def test_a_users_file_survives_in_every_folder_that_is_cleaned(train, engine):
    settings = {"parallelism": {"engine": engine}, "checkpoints": {"keepLast": 1}}
    folder = train("run", **HALF, **settings).folder
    places = [*folder.glob("cache/*-w1"), *folder.glob("checkpoints/*"), folder / "model"]
    places += [folder / name for name in ("cache", "cache/mine", "checkpoints/step-00000009-w1", "checkpoints/mine")]
    for place in places:
        place.mkdir(exist_ok=True)
        (place / "mine.gguf").write_text("mine")
    (next(folder.glob("cache/*-w1")) / "trainmaster.json").unlink()
    (folder / "model/generation_config.json").write_text('{"temperature": 0.5}')
    result = train("run", **settings)
    assert all((place / "mine.gguf").read_text() == "mine" for place in places)
    assert "0.5" in (folder / "model/generation_config.json").read_text()
    assert_same_run(result, train(parallelism={"engine": engine}))


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "compiled.bin", "checkpoints/a", "adapter/a"])
def test_a_users_file_under_one_of_our_names_is_not_overwritten(train, outputs, name):
    (file := outputs / "run" / name).parent.mkdir(parents=True)
    file.write_text("{}\n")
    assert name.partition("/")[0] in train("run", expect="OutputConflict").message
    assert file.read_text() == "{}\n"


def test_data_inside_the_output_and_an_output_inside_the_data_both_resume(train, data, outputs):
    for name, place, source in (("a", "a/cache", "a/cache/train.jsonl"), ("b/out", "b", "b")):
        (outputs / place).mkdir(parents=True)
        shutil.copy(data / "train.jsonl", outputs / place)
        rows = {"train": [{"source": f"pvc://models/{source}"}]}
        train(name, data=rows, **HALF)
        assert_same_run(train(name, data=rows), train())


@pytest.mark.parametrize(
    ("target", "call"),
    [("output.export:write_tensors", 2), *(("storage.paths:StoragePath.move_to", call) for call in (1, 6, 9))],
)
def test_a_kill_while_a_sharded_model_is_replaced_leaves_the_old_one_or_the_new(train, target, call):
    def weights(result):
        return reference.load(result.folder / "model")[0].state_dict()

    shards, settings = ("set_constant", "output.export", "_SHARD_BYTES", 60_000), {"checkpoints": {"enabled": False}}
    old, new = weights(train("run", hook=partial(hooks.several, shards), **HALF, **settings)), weights(train())
    kill = partial(hooks.several, shards, ("signal_at", target, call, signal.SIGKILL))
    left = weights(train("run", hook=kill, expect="Killed", **settings))
    assert any(all(left[name].equal(each[name]) for name in left) for each in (old, new))
    torch.testing.assert_close(weights(train("run", **settings)), new)


def test_a_finished_run_without_checkpoints_is_kept_and_starts_again_only_with_a_warning(train):
    first = train("run", **HALF)
    shutil.rmtree(first.folder / "checkpoints")
    (first.folder / "model/generation_config.json").write_text("{}")
    assert train("run", **HALF).report.progress.step_seconds is None, "nothing was trained"
    assert "starts again from step 1" in warned(train("run"))


def zero(file):
    file.write_bytes(bytes(file.stat().st_size))


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


DAMAGE = {
    "a bad line of metrics": ("metrics.jsonl", lambda file: replace_in(file, "\n", "\nnonsense\n")),
    "a cut run.json": ("run.json", lambda file: file.write_text(file.read_text()[:99])),
    "no run.json": ("run.json", lambda file: file.unlink()),
    "a changed run.json": ("run.json", lambda file: replace_in(file, '"seed": 42', '"seed": 43')),
    "an older marker": ("checkpoints/*1-w1/trainmaster.json", lambda file: file.write_text("[")),
    "a marker's step": ("checkpoints/*2-w1/trainmaster.json", lambda file: replace_in(file, '"step": 2', '"step": 3')),
    "a checkpoint's index": ("checkpoints/*2-w1/.metadata", zero),
    "the token cache": ("cache/*/tokens", zero),
    "the cache's marker": ("cache/*/trainmaster.json", zero),
    "the model's marker": ("model/trainmaster.json", zero),
    "a claim": ("writers/1", lambda file: replace_in(file, '"attempt":1', '"attempt":1,"new":1')),
    "no claims": ("writers", shutil.rmtree),
}


@pytest.mark.parametrize("engine", ["fsdp2", "megatron"])
def test_whatever_a_resume_reads_is_checked_or_rebuilt(train, outputs, engine):
    settings = {"parallelism": {"engine": engine}, "checkpoints": {"everySteps": 1}}
    train("start", **HALF, **settings)
    for number, (name, (pattern, damage)) in enumerate(DAMAGE.items()):
        if engine == "fsdp2" or "checkpoints/" in pattern:
            print(name)
            damage(next(shutil.copytree(outputs / "start", outputs / f"damaged-{number}").glob(pattern)))
            assert_same_run(train(f"damaged-{number}", **settings), train(parallelism={"engine": engine}))


def test_the_record_holds_the_settings_that_trained_and_no_others(train):
    before = record(train("run", **HALF))
    unused = train("run", optimizer={"learningRate": 0.5}, expect="OutputConflict", **HALF)
    assert record(unused) == before
    assert "optimizer.learningRate was 0.001 and is 0.5" in unused.message
    history = record(train("run", optimizer={"learningRate": 0.002}))["history"]
    assert [(entry["firstStep"], entry["schedule"]["peak"]) for entry in history] == [(1, 0.001), (3, 0.002)]


def test_a_best_step_that_was_not_kept_is_named(train):
    settings = {"data": {"validationFraction": 0.2}, "evaluation": {"everySteps": 1}, "checkpoints": {"keepLast": 1}}
    train("run", training={"maxSteps": 1}, **settings)
    settings["optimizer"] = {"learningRate": 1.0}
    train("run", **settings)
    refused = train("run", output={"export": "best"}, expect="OutputConflict", **settings)
    assert "was at step 1, whose checkpoint was not kept" in refused.message


def test_a_merged_model_that_is_no_longer_written_is_moved_aside(train):
    train("run", lora={"merge": True}, **HALF)
    folder = train("run", lora={}).folder
    assert not (folder / "model").exists()
    reference.load(folder / "model-step-2")


@pytest.mark.parametrize("kept", [1, 2])
def test_raising_epochs_after_a_short_step_trains_every_row_again(train, data, tmp_path, kept):
    rows = {"train": [{"source": write_rows(tmp_path / "a.jsonl", read_rows(data / "train.jsonl")[:7])}]}
    once, twice = ({"data": rows, "training": {"maxSteps": None, "epochs": count}} for count in (1, 2))
    train("run", checkpoints={"keepLast": kept}, **once)
    raised, expected = train("run", **twice).column("tokens"), train(**twice).column("tokens")
    assert sum(raised) == sum(expected)
    assert raised == expected or kept == 1, "with the checkpoint before it, the short step is done again whole"


def test_a_checkpoint_that_cannot_be_pruned_is_a_warning(train):
    stuck = partial(hooks.raise_at, "output.checkpoints:discard", None, PermissionError(13, "Permission denied"))
    assert "could not be deleted" in warned(train(hook=stuck, checkpoints={"everySteps": 1}))


def test_a_config_that_cannot_be_built_is_named_and_a_broken_template_costs_no_export(train):
    assert "'nope'" in train(model={"config": {"hidden_act": "nope"}}, expect="InvalidSpec").message
    assert train(data={"chatTemplate": "{{ 1/0 }}"}).weights
