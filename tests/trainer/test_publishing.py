from functools import partial

import pytest

from tests.support import hooks
from tests.support.hub_uploads import READER, WRITER, UploadHub
from tests.support.marks import in_acceptance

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
    hub.repositories["team/tuned"] |= {"model.safetensors.index.json": b"stale", "paper.pdf": b"theirs"}
    without_training = partial(hooks.raise_at, "training.loop:Loop.run", 1, AssertionError())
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
