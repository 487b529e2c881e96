"""task: embed gives sentence-transformers' loss and gradients, and a model that it loads."""

import json
import shutil
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules

from tests.support import hooks
from tests.support.gradients import LAYOUTS, assert_same_step, first_step
from tests.support.jobs import merged, read_rows, write_rows
from tests.support.marks import in_acceptance
from tests.support.previews import generate
from tests.support.training import EMBED

pytestmark = pytest.mark.slow
PROMPTS = {"query": "the question: ", "document": "a text: "}
ONE, TWO = LAYOUTS


def save_embedder(source, folder, mode, normalizes=True, **pooling):
    text = modules.Transformer(str(source), max_seq_length=128)
    text.tokenizer.pad_token = text.tokenizer.pad_token or text.tokenizer.eos_token
    parts = [
        text,
        modules.Pooling(text.get_embedding_dimension(), mode, **pooling),
        *[modules.Normalize()] * normalizes,
    ]
    SentenceTransformer(modules=parts, prompts=PROMPTS).save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder))


def features(model, rows, columns=("anchor", "positive", "negative")):
    prompts = (PROMPTS["query" if column == "anchor" else "document"] for column in columns)
    return [
        model.preprocess([row[column] for row in rows], prompt=prompt)
        for column, prompt in zip(columns, prompts, strict=True)
    ]


@pytest.mark.parametrize(
    ("name", "layout", "mode", "options"),
    [
        ("bert", TWO, "mean", {"include_prompt": False}),
        ("llama", ONE, "lasttoken", {}),
        ("bert", ONE, ("cls", "max", "weightedmean", "mean_sqrt_len_tokens"), {"normalizes": False}),
        in_acceptance("roberta", ONE, "cls", {}),
        in_acceptance("llama", TWO, "weightedmean", {}),
    ],
)
def test_it_equals_sentence_transformers(train, data, tmp_path, name, layout, mode, options):
    model = save_embedder(data / name, tmp_path / "start", mode, **options)
    loss = losses.MultipleNegativesRankingLoss(model)(features(model, read_rows(data / "triplets.jsonl")), None)
    found = first_step(
        train, tmp_path, **merged(EMBED | {"model": {"source": str(tmp_path / "start")}}, LAYOUTS[layout])
    )
    assert_same_step(found, loss, model[0].auto_model)


def test_a_positive_is_never_a_negative(train, data, tmp_path):
    texts = [("one", "red"), ("two", "red"), ("one", "the sky"), ("three", "the sea")]
    rows = [{"anchor": anchor, "positive": positive, "negative": "the sea"} for anchor, positive in texts]
    model = save_embedder(data / "bert", tmp_path / "start", "mean")
    anchors, *documents = (model(each)["sentence_embedding"] for each in features(model, rows))
    hidden = torch.zeros(4, 8, dtype=torch.bool)
    hidden[[0, 0, 1, 2, 2], [1, 2, 0, 0, 1]] = hidden[3, 4:] = True
    loss = F.cross_entropy((20 * anchors @ torch.cat(documents).t()).masked_fill(hidden, -torch.inf), torch.arange(4))
    own = {"model": {"source": str(tmp_path / "start")}, "training": {"globalBatchSize": 4, "microBatchSize": 1}}
    own["data"] = {"train": [{"source": write_rows(tmp_path / "rows.jsonl", rows)}]}
    assert_same_step(first_step(train, tmp_path, **EMBED | own), loss, model[0].auto_model)


def test_both_passes_over_a_micro_batch_drop_the_same(train, tmp_path):
    dropout = {"source": "pvc://data/bert", "config": {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}}
    hook = partial(hooks.note_embeddings, tmp_path / "seen")
    train(hook=hook, model=dropout, training={"maxSteps": 1, "microBatchSize": 1, "packing": False}, **EMBED)
    ahead, trained = (
        [each for has_gradient, each in torch.load(tmp_path / "seen") if has_gradient == kind] for kind in (False, True)
    )
    assert len(trained) > 2
    torch.testing.assert_close(ahead[1 - len(trained) :], trained[1:])


@pytest.mark.parametrize(("name", "lora"), [("bert", None), ("llama", {})])
def test_sentence_transformers_gives_the_export_our_scores(train, data, tmp_path, name, lora):
    rows = [
        {"anchor": row["question"], "positive": row["context"][:60]} for row in read_rows(data / "train.jsonl")[:60]
    ]
    rows.append({"anchor": rows[0]["anchor"], "positive": "Another text that answers it."})
    rows.append({"anchor": rows[1]["anchor"] + " ", "positive": rows[1]["positive"]})
    source = data / name if lora == {} else tmp_path / "start"  # a plain causal model gets a pooling
    if lora is None:
        save_embedder(data / name, source, "mean")
    held_out = {"validation": [{"source": write_rows(tmp_path / "held-out.jsonl", rows)}]}
    result = train(ranks=2, **merged(EMBED, {"model": {"source": str(source)}, "lora": lora, "data": held_out}))
    model, scores = (
        SentenceTransformer(str(result.folder / "model")),
        json.loads((result.folder / "evaluation.json").read_text()),
    )
    assert (model.prompts["query"], model[1].pooling_mode) == (
        ("", "lasttoken") if lora == {} else (PROMPTS["query"], "mean")
    )
    relevant = {row["anchor"]: {each["positive"] for each in rows if each["anchor"] == row["anchor"]} for row in rows}
    queries, corpus = ({row[column]: row[column] for row in rows} for column in ("anchor", "positive"))
    expected = evaluation.InformationRetrievalEvaluator(queries, corpus, relevant, write_csv=False)(model)
    assert len(corpus) > 10 and scores["before"].keys() == scores["change"].keys() == scores["after"].keys()
    assert scores["after"]["ndcgAt10"] == pytest.approx(expected["cosine_ndcg@10"], abs=1e-5)
    assert scores["after"]["recallAt10"] == pytest.approx(expected["cosine_recall@10"], abs=1e-5)
    assert json.loads(generate(result.folder, "Who?")) == pytest.approx(model.encode_query("Who?").tolist(), abs=1e-5)
    again = train(
        base={}, task="evaluate", model={"source": str(result.folder / "model")}, data={"train": None} | held_out
    )
    assert again.report.evaluation.after == pytest.approx(scores["after"], rel=1e-3)


def test_what_cannot_be_kept_or_learned_is_refused(preview, data, tmp_path):
    model = save_embedder(data / "bert", tmp_path / "start", "mean", normalizes=False)
    model.append(modules.Dense(model.get_embedding_dimension(), 4)).save(
        str(tmp_path / "dense"), create_model_card=False
    )
    assert "Transformer, Pooling, Dense" in preview(True, model={"source": str(tmp_path / "dense")}, **EMBED)
    shutil.rmtree(tmp_path / "start/1_Pooling")
    assert "has no 1_Pooling/config.json" in preview(True, model={"source": str(tmp_path / "start")}, **EMBED)
    pairs = {"train": [{"source": "pvc://data/triplets.jsonl", "ignoreColumns": ["negative"]}]}
    assert "Raise training.globalBatchSize" in preview(True, task="embed", data=pairs, training={"globalBatchSize": 1})


@pytest.mark.parametrize("name", ["bert", in_acceptance("sentence-transformers/all-mpnet-base-v2")])
def test_an_adapter_alone_is_loaded_talked_to_and_trained_on(train, data, name):
    model = {
        "source": snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        if "/" in name
        else f"pvc://data/{name}"
    }
    first = train(model=model, lora={"merge": False}, training={"maxSteps": 2}, **EMBED).folder
    own = json.loads(generate(first, "Who?", f"--volume=data={data}"))
    again = {"from": str(first / "adapter")}
    merged_in = train(model=model, lora=again, training={"maxSteps": 1}, optimizer={"learningRate": 1e-12}, **EMBED)
    for folder in (first / "adapter", merged_in.folder / "model"):
        assert SentenceTransformer(str(folder)).encode_query("Who?").tolist() == pytest.approx(own, abs=1e-5)
