"""Input at and past each stated limit ends well or by name, within 2 GB and without hanging."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.any_job import KNOWN
from tests.support.capped import run_capped
from tests.support.jobs import manifest

pytestmark = pytest.mark.slow
MB = 1_000_000
CHATML = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
CHATML += "{{ 'assistant:' if add_generation_prompt }}"


def words(megabytes):
    return "word " * (megabytes * MB // 5)


def chat(text, turns=1):
    return json.dumps({"messages": [{"role": role, "content": text} for role in ("user", "assistant")] * turns})


@pytest.mark.parametrize(
    ("name", "content", "template", "expected"),
    [
        ("200.jsonl", lambda: json.dumps({"text": words(200)}), None, "line 1: one value is longer"),
        ("200.txt", lambda: words(200), None, "line 1: it is longer"),
        ("200.csv", lambda: "text\n" + words(200), None, "line 2: it is longer"),
        ("200.parquet", lambda: words(200), None, "row 1: text is longer"),
        (
            "60.jsonl",
            lambda: json.dumps({"prompt": "a", "completion": words(60)}),
            None,
            r"1 rows kept \(1 of them cut",
        ),
        ("60.csv", lambda: "text\n" + words(60), None, r"1 rows kept \(1 of them cut"),
        ("30-chat.jsonl", lambda: chat(words(15)), CHATML, "1 dropped"),
        ("turns.jsonl", lambda: chat("Hi", 20_000), CHATML, "1 rows kept"),
        ("deep.jsonl", lambda: '{"messages": ' + "[" * 600 + "]" * 600 + "}", CHATML, "nested"),
        ("digits.jsonl", lambda: '{"text": ' + "9" * 5000 + "}", None, "thousands of digits"),
        ("zero.jsonl", lambda: chat("Hi"), "{{ 1/0 }}", "ZeroDivisionError"),
        ("loop.jsonl", lambda: chat("Hi"), "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3, "takes over 5 s"),
        ("large.jsonl", lambda: chat("Hi"), "{{ 'x' * 10 ** 10 }}", "or 1 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and re.fullmatch(r"[\w-]+\.\w+", value) else "",
)
def test_rows_and_templates(data, tmp_path, name, content, template, expected):
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.table({"text": [content()]}), tmp_path / name)
    else:
        (tmp_path / name).write_text(content())
    job = manifest(data={"train": [{"source": str(tmp_path / name)}], "chatTemplate": template, "overlong": "truncate"})
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert re.search(expected, run_capped("preview", tmp_path / "job.yaml", f"--volume=data={data}"))
    (tmp_path / name).unlink()


def doubling(pattern):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {pattern % (n, n)}\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (lambda: doubling("{<<: [*a%d, *a%d]}"), "aliases written out"),
        (lambda: doubling("[*a%d, *a%d]"), "aliases written out"),
        (lambda: f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 50_000}]", "aliases written out"),
        (lambda: "- 1\n" * 249_000, "over 50,000 values"),
        (lambda: "[" + "1," * 499_000 + "]", "over 50,000 values"),
        (lambda: "[" * 999_000, "nested more than"),
        (lambda: json.dumps(manifest(**KNOWN[4])), "model_type: longer than 256"),
        (lambda: json.dumps(manifest(**KNOWN[5])), "Layout"),
        (lambda: json.dumps(manifest(model={"config": {"n_layer": 4097}})), "n_layer: the limit is 4,096"),
    ],
    ids=["merge keys", "aliases", "long alias", "lines", "values", "depth", "type", "largest plan", "layers"],
)
def test_manifests_and_plans(tmp_path, content, expected):
    (tmp_path / "job.yaml").write_text(content())
    assert expected in run_capped("plan", tmp_path / "job.yaml", "--suggest")
