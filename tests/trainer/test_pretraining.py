import json
import math
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from typer.testing import CliRunner

from tests.support import reference, scratch
from tests.support.jobs import job, merged, write_rows
from tests.support.models import word_pieces
from tests.support.paths import require_external
from tests.support.training import pretraining
from trainmaster.cli.main import app
from trainmaster.planning.presets import PRESETS
from trainmaster.planning.shapes import Shape
from trainmaster_trainer.data.indexed import IndexedTokens, write_indexed
from trainmaster_trainer.models.description import describe_model
from trainmaster_trainer.tasks.masking import MaskedSequences, WordPieces

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::megatron")]


def on(*sources, model="llama", **changes):
    entries = [source if isinstance(source, dict) else {"source": str(source)} for source in sources]
    return merged(pretraining(model, data={"train": entries, "validationFraction": None}), changes)


def opened(prefix, vocabulary=2**31):
    return IndexedTokens(prefix.with_suffix(".bin"), prefix.with_suffix(".idx"), "x", vocabulary)


def test_text_trains_as_a_plain_loop_over_its_sequences(train, data, tmp_path):
    model, tokenizer = reference.load(data / "llama")
    text = (data / "text.txt").read_text()[:3000]
    (tmp_path / "a.txt").write_text(text)
    tokens = torch.tensor([*tokenizer(text).input_ids, tokenizer.eos_token_id])
    sequences = [(row[None], row[None]) for row in tokens.unfold(0, 33, 32)]
    result = train(**on(tmp_path / "a.txt", training={"globalBatchSize": len(sequences)}))
    assert result.losses == pytest.approx(reference.train(model, sequences, 4)[0], abs=1e-4)


@pytest.mark.parametrize("packing", [True, False])
def test_bert_trains_as_transformers_computes_it(train, data, tmp_path, packing):
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(data / "bert"), (data / "text.txt").read_text()
    write_indexed(tmp_path / "t", [(tokenizer(text, add_special_tokens=False).input_ids[: 29 * 8], True)], 401)
    dataset = MaskedSequences(opened(tmp_path / "t"), 32, WordPieces.of(tokenizer, 401, False), seed=42, paired=True)
    examples = [dataset.example(index, 0) for index in range(8)]
    fields = {
        "input_ids": "tokens",
        "labels": "targets",
        "token_type_ids": "token_types",
        "next_sentence_label": "label",
    }
    inputs = {
        theirs: torch.tensor(np.array([getattr(each, ours) for each in examples])) for theirs, ours in fields.items()
    }
    expected = transformers.BertForPreTraining.from_pretrained(data / "bert")(**inputs).loss.item()
    assert train(**on(tmp_path / "t", model="bert", training={"packing": packing})).losses[0] == pytest.approx(
        expected, abs=1e-4
    )


def test_masking_takes_whole_words_and_changes_with_the_epoch_alone(data, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(data / "bert")
    body = tokenizer((data / "text.txt").read_text(), add_special_tokens=False).input_ids
    write_indexed(tmp_path / "t", [(body, True)], 401)
    pieces = WordPieces.of(tokenizer, 401, mock=False)
    dataset = MaskedSequences(opened(tmp_path / "t"), 128, pieces, seed=1, paired=True)
    examples = [dataset.example(0, epoch) for epoch in range(200)]
    assert np.array_equal(dataset.example(0, 7).tokens, examples[7].tokens)
    assert len({example.tokens.tobytes() for example in examples}) == 200
    for example in examples:
        chosen = example.targets != -100
        original = np.where(chosen, example.targets, example.tokens)
        first, second = (original[example.token_types == kind] for kind in (0, 1))
        in_order = [*second[:-1], *first[1:-1]] if example.label else [*first[1:-1], *second[:-1]]
        assert in_order == body[:125]
        continuations = np.flatnonzero(pieces.continues_word[original])
        assert np.array_equal(chosen[continuations], chosen[continuations - 1])
    chosen = np.stack([example.targets != -100 for example in examples])
    assert chosen.mean() == pytest.approx(0.145, abs=0.015)
    assert (np.stack([example.tokens for example in examples])[chosen] == pieces.mask).mean() == pytest.approx(
        0.8, abs=0.04
    )
    assert 70 < sum(example.label for example in examples) < 130


@pytest.mark.parametrize(("vocabulary", "dtype"), [(50257, np.uint16), (128256, np.int32)])
def test_token_files_are_byte_for_byte_megatrons(tmp_path, vocabulary, dtype):
    """Token ids past 65,535 survive the file format."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    documents = [[1, 2, vocabulary - 256], [4], [5, 6]]
    builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for document in documents:
        builder.add_document(document, [len(document)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    write_indexed(tmp_path / "ours", [(document, True) for document in documents], vocabulary)
    for ending in ("bin", "idx"):
        assert (tmp_path / f"ours.{ending}").read_bytes() == (tmp_path / f"theirs.{ending}").read_bytes()
    assert opened(tmp_path / "theirs").read(1, 4).tolist() == [2, vocabulary - 256, 4, 5]


def test_offsets_past_4_gib_survive(tmp_path):
    """Offsets past 32 bits are read right. The file is sparse."""
    from megatron.core.datasets.indexed_dataset import _IndexWriter

    with _IndexWriter(str(tmp_path / "big.idx"), np.int32) as writer:
        writer.write([2**29, 2**29, 2], None, [0, 1, 2, 3])
    with (tmp_path / "big.bin").open("wb") as file:
        file.seek(2**32)
        file.write(struct.pack("<2i", 128000, 7))
    assert opened(tmp_path / "big").read(2**30, 2).tolist() == [128000, 7]


def test_damaged_token_files_are_named(train, tmp_path):
    write_indexed(tmp_path / "t", [([5] * 500 + [9000], True)], 50257)
    assert "id 9000" in train(expect="BadData", **on(tmp_path / "t")).message
    (tmp_path / "t.bin").write_bytes(bytes(600))
    assert "t.bin is truncated" in train(expect="BadData", **on(tmp_path / "t.bin")).message
    (tmp_path / "t.idx").write_bytes(b"")
    assert "not a Megatron index" in train(expect="BadData", **on(tmp_path / "t")).message


def test_rows_parquet_and_tokenized_files_all_give_the_same_run(train, data, tmp_path):
    lines = (data / "text.txt").read_text().splitlines()
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": line} for line in lines])
    for number, part in enumerate((lines[:30], lines[30:])):
        pyarrow.parquet.write_table(pyarrow.table({"body": part}), tmp_path / f"{number}.parquet")
    transformers.AutoTokenizer.from_pretrained(data / "llama").backend_tokenizer.model.save(str(tmp_path))
    done = CliRunner().invoke(app, ["tokenize", rows, f"--tokenizer={tmp_path}", f"--output={tmp_path}/out/corpus"])
    assert f"{len(lines)} documents" in done.output, "from vocab.json and merges.txt alone"

    expected = train(**on(rows)).losses
    assert train(**on({"source": f"{tmp_path}/*.parquet", "columns": {"text": "body"}})).losses == expected
    assert train(**on(tmp_path / "out/corpus", data={"format": "tokens"})).losses == expected


def test_a_long_text_is_tokenized_as_if_whole(data, tmp_path):
    text = (data / "text.txt").read_text() * 20
    (tmp_path / "long.txt").write_text(text)
    CliRunner().invoke(app, ["tokenize", f"{tmp_path}/long.txt", f"--tokenizer={data}/llama", f"--output={tmp_path}/t"])
    tokens = opened(tmp_path / "t")
    assert tokens.read(0, len(tokens)).tolist() == [
        *transformers.AutoTokenizer.from_pretrained(data / "llama")(text).input_ids,
        0,
    ]


def test_weights_decide_the_mix_and_the_test_loss_is_reported(train, tmp_path):
    for name, token in (("a", 5), ("b", 9)):
        write_indexed(tmp_path / name, [([token] * 2000, True)], 401)
    alone = [train(**on(tmp_path / name)).losses[0] for name in "ab"]
    blend = on(
        {"source": f"{tmp_path}/a", "weight": 3}, {"source": f"{tmp_path}/b", "weight": 1}, data={"testFraction": 0.1}
    )
    result = train(**blend)
    assert result.losses[0] == pytest.approx(0.75 * alone[0] + 0.25 * alone[1], abs=1e-4)
    model, _ = reference.load(result.folder / "model")
    expected = reference.mean_loss(model, [(torch.full((1, 33), token),) * 2 for token in (5, 9)]).item()
    assert result.report.progress.test_loss == pytest.approx(expected, abs=1e-3)
    assert json.loads((result.folder / "run.json").read_text())["result"]["testLoss"] == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_trains_on_mock_tokens_without_a_tokenizer(train, preset):
    small = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 300}
    small |= {"num_key_value_heads": 2, "intermediate_size": 32} if preset.startswith(("llama", "qwen")) else {}
    result = train(
        task="pretrain",
        model={"source": None, "preset": preset, "config": small},
        data={"mock": True, "train": None},
        training={"sequenceLength": 16},
    )
    assert result.losses[0] == pytest.approx(math.log(300) + (math.log(2) if preset == "bert-110m" else 0), abs=0.1)


@pytest.mark.parametrize(
    ("preset", "count"),
    {
        "llama3-8b": 8_030_261_248,
        "llama3-70b": 70_553_706_496,
        "llama3.2-1b": 1_235_814_400,
        "qwen2.5-7b": 7_615_616_512,
        "gpt-124m": 124_439_808,
        "bert-110m": 110_106_428,
        "bert-110m-megatron": 109_514_298,
    }.items(),
)
def test_transformers_and_the_planner_both_give_presets_their_published_sizes(preset, count):
    model = describe_model(job(model={"source": None, "preset": preset}).spec, None, None)
    assert model.skeleton().num_parameters() == model.shape.parameters == count
    assert Shape.of(PRESETS[preset].config).parameters == count


@pytest.mark.acceptance
def test_a_bert_learns_wikitext_from_scratch(train, tmp_path):
    """Its loss includes the sentence-order term, so the masked-LM loss is measured apart, by transformers."""
    text = require_external("data/wikitext2-valid.txt")
    tokenizer = word_pieces(text.read_text(), 2000)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    folder = train(**scratch.settings("bert-110m", f"{tmp_path}/tokenizer", str(text), steps=1200)).folder

    tokens = opened(next(folder.glob("cache/*")) / "text")
    dataset = MaskedSequences(tokens, 32, WordPieces.of(tokenizer, 2000, False), seed=42, paired=True)
    held_out = [dataset.example(index, 0) for index in range(math.ceil(0.98 * len(dataset)), len(dataset))]
    fields = {"input_ids": "tokens", "labels": "targets", "token_type_ids": "token_types"}
    inputs = {
        theirs: torch.tensor(np.array([getattr(each, ours) for each in held_out])) for theirs, ours in fields.items()
    }
    scratch.assert_beats_unigrams(
        folder, text, transformers.BertForMaskedLM.from_pretrained(folder / "model")(**inputs).loss.item()
    )
