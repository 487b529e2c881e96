"""Others may write to an output folder, or hand one over. Nothing in it is run, or taken for another run's."""

import json
import os
import pickle
import shutil
import zlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.support import hooks
from trainmaster_trainer.output import compiled
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.storage.locations import locate


class MakesAFolder:
    def __init__(self, folder):
        self._folder = str(folder)

    def __reduce__(self):
        return os.makedirs, (self._folder,)


def put(checkpoint, name, content):
    """With a marker that agrees, as anyone can make one."""
    (checkpoint / name).write_bytes(content)
    marker = json.loads((checkpoint / "trainmaster.json").read_text())
    marker.pop("checksum")
    marker["files"][name], marker["checksums"][name] = len(content), zlib.crc32(content)
    (checkpoint / "trainmaster.json").write_text(json.dumps(marker))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "name", "is_checked_first"),
    [("fsdp2", ".metadata", True), ("fsdp2", ".metadata", False), ("megatron", "common.pt", False)],
)
def test_a_pickle_in_a_checkpoint_is_not_run(train, tmp_path, engine, name, is_checked_first):
    run = partial(train, "run", parallelism={"engine": engine})
    (checkpoint,) = run(training={"maxSteps": 1}).folder.glob("checkpoints/*")
    torch.save(canary := MakesAFolder(tmp_path / "canary"), tmp_path / "saved")
    put(checkpoint, name, pickle.dumps(canary) if name == ".metadata" else (tmp_path / "saved").read_bytes())
    # The file could be swapped between the check and the load.
    unchecked = partial(hooks.set_constant, "output.checkpoints", "has_plain_metadata", bool)
    image = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    result = run(hook=None if is_checked_first else unchecked, environment=image, expect=None)
    assert not (tmp_path / "canary").exists()
    assert result.reason == "CheckpointCorrupt" if is_checked_first else result.reason != "Completed"


@pytest.mark.parametrize(
    ("writers_key", "readers_key", "is_loaded"),
    [("a", "a", True), ("a", "b", False), ("a", "", False), ("", "", False)],
)
def test_compiled_code_is_loaded_only_under_the_key_that_signed_it(
    tmp_path, monkeypatch, writers_key, readers_key, is_loaded
):
    output = OutputFolder(locate(str(tmp_path), {}), writer=1)
    world = SimpleNamespace(rank=0, local_rank=0, gather=lambda each: [each], on_every_rank=lambda work: work())
    monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: (b"code", None))
    monkeypatch.setattr(torch.compiler, "load_cache_artifacts", load := mock.Mock())
    monkeypatch.setenv("TRAINMASTER_COMPILE_CACHE_KEY", writers_key)
    compiled.CompileCache(output, world).keep()
    monkeypatch.setenv("TRAINMASTER_COMPILE_CACHE_KEY", readers_key)
    compiled.CompileCache(output, world).restore()
    assert load.call_args_list == [mock.call(b"code")] * is_loaded


@pytest.mark.slow
def test_a_run_keeps_its_id_and_a_new_one_in_its_place_gets_another(train, outputs):
    def id_after(steps):
        return json.loads((train("run", training={"maxSteps": steps}).folder / "run.json").read_text())["id"]

    first, longer = id_after(1), id_after(2)
    shutil.rmtree(outputs / "run")
    assert first == longer != id_after(1)
