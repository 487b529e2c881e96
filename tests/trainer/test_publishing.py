from functools import partial

import huggingface_hub
import pytest

from tests.support import hooks
from tests.support.hub_uploads import READER, WRITER, UploadHub
from tests.support.marks import in_acceptance
from trainmaster.api.reasons import Failure
from trainmaster.api.recipe import Output
from trainmaster_trainer.output import publishing
from trainmaster_trainer.storage.locations import locate

pytestmark = pytest.mark.slow
PUBLISHED = {"output": {"publish": "hf://team/tuned"}}


@pytest.fixture
def hub():
    yield (hub := UploadHub())
    hub.close()


def test_a_failed_upload_is_done_again_without_training_and_then_never(train, hub, tmp_path):
    run = partial(train, "run", environment=hub.environment(tmp_path), **PUBLISHED)
    hub.refusals = 3
    failed = run(hook=partial(hooks.set_constant, "output.publishing", "_PAUSES", (0, 0)), expect="PublishFailed")
    (failed.folder / "model/notes.txt").write_text("mine")
    hub.repositories["team/tuned"] |= {"paper.pdf": b"theirs"}
    without_training = partial(hooks.raise_at, "training.trainer:Trainer.fit", 1, AssertionError())
    results = [run(hook=without_training) for _ in range(2)]
    assert ({each.report.published for each in results}, hub.commits) == ({f"hf://team/tuned@{1:040x}"}, 1)
    ours = {
        file.name: file.read_bytes()
        for file in (failed.folder / "model").iterdir()
        if file.name not in ("notes.txt", "trainmaster.json")
    }
    assert (hub.repositories["team/tuned"], hub.private["team/tuned"]) == (ours | {"paper.pdf": b"theirs"}, True)
    assert b'from_pretrained("team/tuned")' in ours["README.md"]
    assert not [file for file in failed.folder.rglob("*") if file.is_file() and WRITER.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    ("token", "reason", "text"),
    [
        in_acceptance("", "BadCredentials", "no token"),
        (READER, "BadCredentials", "may not write"),
        (WRITER, "InvalidSpec", "is public"),
    ],
    ids=["no token", "read-only", "public"],
)
def test_access_is_checked_before_anything_is_trained(train, hub, tmp_path, token, reason, text):
    hub.repositories["team/tuned"], hub.private["team/tuned"] = {}, False
    result = train(environment=hub.environment(tmp_path, token), expect=reason, **PUBLISHED)
    assert (text in result.message, result.folder.exists()) == (True, False)


@pytest.fixture
def publish(hub, tmp_path_factory, monkeypatch):
    """Checks access, and uploads files by these names. Gives what the repository then holds."""
    monkeypatch.setenv("HF_TOKEN", WRITER)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(publishing, "HfApi", partial(huggingface_hub.HfApi, hub.address))
    hub.repositories["team/tuned"], hub.private["team/tuned"] = {}, True

    def publish(*names):
        folder, settings = tmp_path_factory.mktemp("model"), Output(location="out", publish="hf://team/tuned")
        for name in names:
            (folder / name).write_text("ours")
        publishing.check_access(settings)
        publishing.upload(settings, locate(str(folder), {}), list(names), 1)
        return hub.repositories["team/tuned"]

    return publish


def test_an_upload_replaces_all_of_an_earlier_one_and_nothing_else(hub, publish):
    theirs = dict.fromkeys(("README.md", "v1/model.safetensors", "v1/config.json"), b"theirs")
    hub.repositories["team/tuned"] |= theirs
    publish("README.md", "model-00001.safetensors", "model.safetensors.index.json", "chat_template.jinja")
    ours = dict.fromkeys(("trainmaster-README.md", "model.safetensors"), b"ours")
    assert publish("README.md", "model.safetensors") == theirs | ours


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "config.json", "chat_template.jinja"])
def test_a_repository_with_someone_elses_model_or_edit_is_refused(hub, publish, name):
    publish("model.safetensors", "config.json")[name] = b"theirs"
    with pytest.raises(Failure, match=f"did not upload.*{name}"):
        publish("model.safetensors", "config.json")
    assert (hub.repositories["team/tuned"][name], hub.commits) == (b"theirs", 1)
