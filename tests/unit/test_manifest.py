import pytest
from typer.testing import CliRunner

from tests.support.invalid import INVALID
from tests.support.jobs import job, manifest
from tests.support.paths import ROOT
from tests.unit.simulation import Simulation
from tools.generate import generated_files
from trainmaster.api.crd import spec_schema, status_schema
from trainmaster.api.documents import InvalidManifest, dump_documents
from trainmaster.api.manifest import load_job, load_jobs
from trainmaster.api.report import Report
from trainmaster.api.units import amount, format_duration, seconds
from trainmaster.cli.main import app

EXAMPLE = (ROOT / "examples/llama3-sft.yaml").read_text()


def load(tmp_path, content, *settings):
    (tmp_path / "job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_job(tmp_path / "job.yaml", settings)


@pytest.mark.parametrize("command", ["run", "render"])
@pytest.mark.parametrize(("changes", "path"), INVALID.values(), ids=INVALID)
def test_the_cli_refuses_with_the_fields_path(tmp_path, command, changes, path):
    (tmp_path / "job.yaml").write_text(dump_documents([manifest(**changes)]))
    result = CliRunner().invoke(app, [command, str(tmp_path / "job.yaml")])
    assert result.exit_code == 2
    assert f"{path}: " in result.stderr


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda file: file.stem)
def test_examples_are_valid(file):
    assert {job.kind for job in load_jobs(file)} == {"TrainingJob"}


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + EXAMPLE.encode(),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("\n", "\r\n"),
        f"---\napiVersion: v1\nkind: Secret\n---\n{EXAMPLE}---\n",
        EXAMPLE + "  checkpoints:\n",
        EXAMPLE.replace("maxSteps: 100", "maxSteps: 1e2"),
        EXAMPLE + "status: {phase: Running}\n",
    ],
    ids=["BOM", "UTF-16", "CRLF", "other documents", "empty section", "exponent", "status"],
)
def test_a_manifest_as_people_save_it(tmp_path, content):
    assert load(tmp_path, content).spec == load(tmp_path, EXAMPLE).spec


def test_scalars_are_read_as_kubectl_reads_them(tmp_path):
    spec = load(tmp_path, EXAMPLE, "model.revision=2024-01-31", "training.packing=no").spec
    assert (spec.optimizer.learning_rate, spec.model.revision, spec.training.packing) == (5e-6, "2024-01-31", False)


def test_set_reaches_into_lists_makes_sections_and_removes_with_null(tmp_path):
    spec = load(
        tmp_path, EXAMPLE, "data.train[0].split=train[:5]", "runPolicy.backoffLimit=0", "resources.gpu=null"
    ).spec
    assert (spec.data.train[0].split, spec.run_policy.backoff_limit, spec.resources.gpu) == ("train[:5]", 0, None)


@pytest.mark.parametrize(
    ("content", "settings", "complaint"),
    [
        (EXAMPLE + "  task: hunter2\n", (), 'duplicate key "task"$'),
        ("a:\n\tb: 1", (), "line 2"),
        ("", (), "at least one TrainingJob"),
        (f"{EXAMPLE}---\n{EXAMPLE}", (), "two jobs called"),
        ("#" * 1_000_001, (), "larger than"),
        (EXAMPLE + "  x: &loop [*loop]\n", (), "aliases"),
        (EXAMPLE, ("training.maxSteps=0x_",), "line 1: not a valid int"),
        (EXAMPLE, ("training.maxSteps=" + "9" * 5000,), "not a valid int"),
        (EXAMPLE, ("resources.memory=" + "9" * 400,), "spec.resources.memory: is larger"),
        (EXAMPLE, ("model.config=" + "[" * 600 + "]" * 600,), "nested more than 64 deep"),
        (EXAMPLE, ('model.config={a: "\\ud83d"}',), "spec.model.config.a: holds half"),
        (EXAMPLE, ("model.config={a: !!binary YQ==}",), "has no bytes"),
        (EXAMPLE, ("image={{ .Values.image }}",), "put quotes around"),
        (EXAMPLE, ("training.maxStep=5",), r"training.maxStep: unknown field; did you mean maxSteps\?"),
        (EXAMPLE, ("training.learning_rate=5",), r"did you mean spec.optimizer.learningRate\?"),
        (EXAMPLE, ("data.train[0].colums={}",), r"did you mean columns\?"),
        (EXAMPLE, ("training.maxSteps",), "PATH=VALUE"),
        (EXAMPLE, ("data.train[3].split=x",), "data.train has no entry 3"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_what_is_no_manifest_is_explained(tmp_path, content, settings, complaint):
    with pytest.raises(InvalidManifest, match=complaint):
        load(tmp_path, content, *settings)


def test_generated_files_match_the_models():
    stale = [file.name for file, content in generated_files().items() if file.read_text() != content]
    assert not stale, "run `make generate`"


def test_every_field_has_a_description():
    def undescribed(schema):
        for name, field in schema.get("properties", {}).items():
            yield from [] if field.get("description") else [name]
            yield from undescribed(field.get("items", field))

    assert [*undescribed(spec_schema()), *undescribed(status_schema())] == []


@pytest.mark.parametrize(
    ("changes", "restarts"),
    [
        ({"runPolicy": {"backoffLimit": 9, "ttlAfterFinished": "1h"}}, False),
        ({"training": {"seed": 42}}, False),
        ({"runPolicy": {"gracePeriod": "5m"}}, True),
        ({"image": "other"}, True),
        ({"training": {"maxSteps": 9}}, True),
    ],
)
def test_only_what_reaches_a_pod_changes_the_digest(changes, restarts):
    assert (job(**changes).spec.pod_digest() != job().spec.pod_digest()) == restarts


def test_units():
    assert [seconds(text) for text in ("45s", "1h30m", "2d")] == [45, 5400, 172800]
    assert [format_duration(total) for total in (0, 59.6, 3900, 3605, 90000)] == ["0s", "1m", "1h5m", "1h", "1d1h"]
    assert [amount(value) for value in (2, "500m", "1.5Gi")] == [2, 0.5, 1.5 * 2**30]


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"task": "pretrain", "data": {"overlong": "drop"}}, "data.overlong"),
        ({"optimizer": {"schedule": "constant", "minLearningRate": 0}}, "optimizer.minLearningRate"),
        ({"optimizer": {"schedule": "constant", "warmupSteps": 1, "decaySteps": 9}}, "optimizer.decaySteps"),
        ({"evaluation": {"maxExamples": 5}}, "evaluation.maxExamples"),
        ({"checkpoints": {"enabled": False, "everySteps": 5}}, "checkpoints.everySteps"),
        ({"data": {"train": [{"source": "a.jsonl", "delimiter": ";"}]}}, "data.train[0].delimiter"),
        ({"data": {"train": [{"source": "a.parquet", "encoding": "cp1252"}]}}, "data.train[0].encoding"),
        ({"data": {"train": [{"source": "a", "weight": 2}]}}, "data.train[0].weight"),
        ({"profiling": {}, "training": {"maxSteps": 2}}, "profiling"),
        ({"podTemplate": {"spec": {"restartPolicy": "Always"}}}, "podTemplate.spec.restartPolicy"),
    ],
)
def test_a_field_without_effect_runs_with_a_warning_that_outlasts_the_trainers(changes, field):
    sim = Simulation(**changes).start()
    assert sim.status.warnings[0].startswith(f"spec.{field} has no effect: ")
    sim.report = Report(warnings=["The trainer's."])
    assert len(sim.settle().status.warnings) == 2
