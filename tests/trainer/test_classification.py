import json
from functools import partial

import peft
import pytest
import torch
import transformers

from tests.support import hooks, reference
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.marks import in_acceptance
from tests.support.previews import generate
from tests.support.training import CLASSIFY

pytestmark = pytest.mark.slow
load = transformers.AutoModelForSequenceClassification.from_pretrained


def logits_of(model, tokenizer, rows):
    texts = [filter(None, (row["text"], row["textPair"])) for row in rows]
    return torch.cat([model(**tokenizer(*each, return_tensors="pt")).logits for each in texts])


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("bert", None),
        in_acceptance("roberta", None),
        ("llama", None),
        in_acceptance("gpt2", None),
        in_acceptance("megatron-bert", {}),
        ("roberta", {}),
        ("qwen2", {}),
    ],
)
def test_two_ranks_follow_a_plain_loop_and_the_result_loads(train, data, name, lora):
    rows = read_rows(data / "topics.jsonl")
    settings = merged(CLASSIFY, {"model": {"source": f"pvc://data/{name}"}, "lora": lora})
    settings["data"] = settings["data"] | {"validation": settings["data"]["train"], "allowOverlap": True}
    result = train(ranks=2, **settings)
    start = train(hook=partial(hooks.instead_of_training, hooks.nothing), **settings).folder
    tokenizer, labels = transformers.AutoTokenizer.from_pretrained(start / "model"), torch.tensor([1, 0, 2] * 2)

    def with_adapter(folder, **options):
        return peft.PeftModel.from_pretrained(load(data / name, num_labels=3), folder / "adapter", **options)

    def loss_of(model, rows):
        return torch.nn.functional.cross_entropy(logits_of(model, tokenizer, rows), labels)

    model = load(start / "model") if lora is None else with_adapter(start, is_trainable=True)
    assert result.losses == pytest.approx(reference.train(model, rows, 4, loss_of=loss_of)[0], abs=1e-4)
    assert bool(result.report.warnings) == (name == "megatron-bert"), "only this one cannot be packed"
    expected = logits_of(model, tokenizer, rows)
    for loaded in (load(result.folder / "model"), *([] if lora is None else [with_adapter(result.folder)])):
        torch.testing.assert_close(logits_of(loaded, tokenizer, rows), expected, atol=2e-3, rtol=0)

    said = expected.argmax(dim=1)
    f1 = [2 * ((said == n) & (labels == n)).sum() / ((said == n).sum() + 2) for n in range(3)]
    assert result.metrics[-1]["validationAccuracy"] == pytest.approx((said == labels).float().mean().item())
    assert result.report.progress.metrics["validationMacroF1"] == pytest.approx(sum(f1).item() / 3, abs=1e-4)
    label, *chances = generate(result.folder, json.dumps(rows[1])).split("\n")
    assert label == "abc"[said[1]]
    assert [float(each[3:]) for each in sorted(chances)] == pytest.approx(expected[1].softmax(0).tolist(), abs=1e-3)
    scores = json.loads((result.folder / "evaluation.json").read_text())
    assert scores["confusion"]["counts"] == torch.bincount(3 * labels + said, minlength=9).view(3, 3).tolist()
    assert len(scores["mistakes"]) == (said != labels).sum()
    assert "The confusion matrix" in (result.folder / "report.html").read_text()


def labelled(tmp_path, name, labels):
    return [{"source": write_rows(tmp_path / name, [{"text": "Some text", "label": label} for label in labels])}]


def test_numbers_are_ordered_by_value_however_they_are_spelt_and_an_adapter_alone_answers(train, data, tmp_path):
    rows = {"train": labelled(tmp_path, "a.jsonl", [10, "2", 2.0, " 1 ", None])}
    result = train(task="classify", model={"source": "pvc://data/bert"}, lora={"merge": False}, data=rows)
    assert json.loads((result.folder / "adapter/labels.json").read_text()) == ["1", "2", "10"]
    assert "1 because the label is empty" in result.report.warnings[0]
    assert generate(result.folder, "Some text", f"--volume=data={data}").split()[0] in ("1", "2", "10")


def test_a_trained_head_is_kept_for_its_own_labels_and_replaced_for_others(train, tmp_path):
    first = train(training={"maxSteps": 30}, **CLASSIFY)
    again = {"model": {"source": str(first.folder / "model")}}
    assert train(**CLASSIFY, **again).losses[0] < first.losses[-1]
    other = train(task="classify", data={"train": labelled(tmp_path, "a.jsonl", ["x", "y"])}, **again)
    assert load(other.folder / "model").config.id2label == {0: "x", 1: "y"}


@pytest.mark.parametrize(
    ("training", "validation", "complaint"),
    [
        (["a", "b"], ["a", "c"], "b.jsonl, line 2: label c is not in the training data"),
        (["good", "Good", "bad"], ["bad"], "Spell it one way"),
        (["a"], ["a"], "needs 2 to"),
        (["a", "b"], [["a", "b"]], "b.jsonl, line 1: its label is a list"),
    ],
)
def test_labels_that_cannot_work_are_named(train, tmp_path, training, validation, complaint):
    rows = {"train": labelled(tmp_path, "a.jsonl", training), "validation": labelled(tmp_path, "b.jsonl", validation)}
    assert complaint in train(task="classify", data=rows, expect="BadData").message
