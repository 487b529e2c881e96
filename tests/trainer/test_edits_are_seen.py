"""An edit of an input or of the spec is trained on, or refused."""

import os
import shutil
from functools import partial

import pytest

from tests.support import hooks
from tests.support.jobs import merged
from tests.support.training import PREFERENCE
from trainmaster.api.report import MountedInputs
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.storage.digests import Digests
from trainmaster_trainer.storage.locations import locate


def edit(file, place):
    with file.open("r+b") as opened:
        os.pwrite(opened.fileno(), b"x", place)


def test_one_byte_anywhere_in_a_large_file_changes_its_digest_and_a_copy_does_not(tmp_path):
    (tmp_path / "model").mkdir()
    (file := tmp_path / "model/model.safetensors").write_bytes(bytes(12 << 20))
    files, root, seen = ModelFiles("", str(file.parent), {}), locate(str(tmp_path), {}), set()
    for place in range(1 << 19, 12 << 20, 1 << 20):
        edit(file, place)
        seen.add(last := files.identity(digests := Digests.kept_in(root)))
        digests.keep_in(root)
    shutil.copy(file, tmp_path / "copy")
    (tmp_path / "copy").replace(file)
    assert (len(seen), files.identity(Digests.kept_in(root))) == (12, last)


@pytest.mark.slow
def test_after_preparation_no_unchanged_input_or_cache_is_read_to_know_it(train):
    settings = {"data": {"validationFraction": 0.2}}
    train("run", preparation=MountedInputs(), expect="Prepared", **settings)
    unread = [
        ("raise_at", each, None, AssertionError())
        for each in ("storage.digests:digest_of", "output.cache:checksums_of", "run.reading:pick_rows")
    ]
    assert train("run", hook=partial(hooks.several, *unread), **settings).losses


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    from tests.support.training import Trainer

    train = Trainer(data, tmp_path_factory.mktemp("finished"))
    train("run", **PREFERENCE)
    return lambda expect, changes: train(
        "run", preparation=MountedInputs(), expect=expect, **merged(PREFERENCE, changes)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"preference": {"loss": "simpo"}}, "preference.loss was"),
        ({"optimizer": {"learningRate": 0.1}}, "optimizer.learningRate was"),
        ({"training": {"precision": "bf16-mixed"}}, "training.precision was"),
        ({"training": {"maxSteps": 2}}, "maxSteps: 4"),
    ],
)
def test_preparation_refuses_an_edit_that_would_train_nothing(finished, changes, said):
    assert said in finished("OutputConflict", changes).message


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"training": {"microBatchSize": 1, "precision": "fp32"}, "preference": {"loss": "dpo"}},
        {"training": {"maxSteps": 5}, "optimizer": {"learningRate": 0.1}},
    ],
    ids=["the same weights", "more steps"],
)
def test_and_takes_one_that_changes_nothing_or_trains_on(finished, changes):
    assert finished("Prepared", changes).report.data.train.kept == 6
