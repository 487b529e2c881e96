import json

from typer.testing import CliRunner

from tests.support.jobs import manifest, merged
from trainmaster.api.documents import dump_documents
from trainmaster.cli.main import app


class Shown(dict):
    @property
    def pairs(self):
        return [(example["text"], example["trained"]) for example in self["examples"]]

    @property
    def turns(self):
        """The trained stretches of the first example."""
        return [segment["text"] for segment in self["examples"][0]["segments"] if segment["trained"]]


class Preview:
    def __init__(self, data, folder):
        self._data, self.folder = data, folder

    def __call__(self, fails=False, **changes):
        """What `trainmaster preview` shows, or with `fails` its error message."""
        (self.folder / "job.yaml").write_text(dump_documents([manifest(**changes)]))
        arguments = ["preview", str(self.folder / "job.yaml"), "-o", "json", f"--volume=data={self._data}"]
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert bool(done.exit_code) == fails, done.output
        return done.stderr if fails else Shown(json.loads(done.stdout))

    def file(self, name, content, fails=False, data=None, model=None, **source):
        (self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        sources = {"train": [{"source": str(self.folder / name)} | source]}
        return self(fails, data=merged(sources, data or {}), model=model or {})


def generate(*arguments):
    done = CliRunner().invoke(app, ["generate", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout.removesuffix("\n")
