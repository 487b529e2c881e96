from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support import hooks, reference
from tests.support.jobs import read_rows, write_rows

pytestmark = pytest.mark.slow


def on_rows(tmp_path, rows, **training):
    """Settings under which every step sees exactly these rows."""
    source = write_rows(tmp_path / "rows.jsonl", rows)
    return {"data": {"train": [{"source": source}]}, "training": {"globalBatchSize": len(rows)} | training}


def assert_like_plain_transformers(result, folder, rows, steps=4):
    model, tokenizer = reference.load(folder)
    losses, norms = reference.train(model, [reference.labelled(tokenizer, row) for row in rows], steps)
    assert result.losses == pytest.approx(losses, abs=1e-4)
    assert result.column("gradNorm") == pytest.approx(norms, rel=1e-3)
    exported, _ = reference.load(result.folder / "model")
    tokens = torch.arange(1, 30)[None]
    torch.testing.assert_close(exported(tokens).logits, model(tokens).logits, atol=2e-3, rtol=0)


@pytest.fixture
def rows(data):
    return read_rows(data / "train.jsonl")[:5]


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2", "mistral", "mixtral", "granite", "gemma2", "bloom"])
def test_two_ranks_train_as_plain_transformers_does(train, data, tmp_path, rows, name):
    """Buffers left empty on either rank would change the first loss."""
    result = train(ranks=2, model={"source": f"pvc://data/{name}"}, **on_rows(tmp_path, rows))
    assert_like_plain_transformers(result, data / name, rows)
    assert ("padded" in str(result.report.warnings)) == (name in ("gemma2", "bloom")), "only these two cannot be packed"


def test_the_layout_does_not_change_the_losses(train):
    validated = {"data": {"validation": [{"source": "pvc://data/validation.jsonl"}]}, "evaluation": {"everySteps": 2}}
    expected = train(**validated)
    for ranks, training in [
        (1, {"microBatchSize": 1}),
        (1, {"microBatchSize": 4, "packing": False}),
        (2, {"microBatchSize": 1, "packing": False}),
        (2, {"microBatchSize": 1, "activationCheckpointing": "full"}),
        (3, {"activationCheckpointing": "selective"}),
    ]:
        result = train(ranks=ranks, training=training, **validated)
        for key in ("loss", "validationLoss", "tokens"):
            assert result.column(key) == pytest.approx(expected.column(key), abs=1e-4), (ranks, training, key)


@pytest.mark.parametrize(("ranks", "micro"), [(1, 1), (1, 2), (2, 1)])
def test_short_and_long_targets_weigh_by_their_tokens(train, data, tmp_path, ranks, micro):
    rows = [{"prompt": "Say", "completion": " is"}, {"prompt": "Say", "completion": " the" * 200}]
    result = train(ranks=ranks, **on_rows(tmp_path, rows, microBatchSize=micro, packing=False))
    assert_like_plain_transformers(result, data / "llama", rows)


def test_the_loss_in_many_chunks_is_the_same(train, data, tmp_path, rows):
    hook = partial(hooks.set_constant, "engines.head", "logits_per_chunk", partial(max, 3 * 401))
    assert_like_plain_transformers(train(hook=hook, **on_rows(tmp_path, rows)), data / "llama", rows)


def test_a_rank_without_a_target_changes_nothing(train, data, tmp_path, rows):
    assert_like_plain_transformers(train(ranks=2, **on_rows(tmp_path, rows[:1])), data / "llama", rows[:1])


def test_odd_row_counts_are_each_counted_once(train, data, tmp_path, rows):
    """Five rows on two ranks, in a short last step and unequal numbers of batches, and one row to validate on."""
    settings = on_rows(tmp_path, rows, globalBatchSize=3, microBatchSize=1, sequenceLength=96, maxSteps=None, epochs=1)
    settings["data"] |= {"validation": [{"source": write_rows(tmp_path / "one.jsonl", rows[:1])}], "allowOverlap": True}
    result = train(ranks=2, **settings)
    model, tokenizer = reference.load(result.folder / "model")
    examples = [reference.labelled(tokenizer, row) for row in rows]
    assert result.column("step") == [1, 2]
    assert sum(result.column("tokens")) == sum(min(96, tokens.numel()) - 1 for tokens, _ in examples)
    assert result.column("validationLoss") == pytest.approx([reference.mean_loss(model, examples[:1]).item()], abs=1e-4)


def test_a_model_whose_pad_token_is_its_eos_learns_to_stop(train, tmp_path):
    rows = [
        {"prompt": "Portugal:", "completion": " Lisbon"},
        {"prompt": "And now for Mexico:", "completion": " Mexico City"},
    ]
    result = train(
        model={"source": "pvc://data/gpt2"},
        optimizer={"learningRate": 1e-2},
        **on_rows(tmp_path, rows, maxSteps=40, packing=False),
    )
    model, tokenizer = reference.load(result.folder / "model")
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert [reference.answer(model, tokenizer, row["prompt"]) for row in rows] == [
        (row["completion"], True) for row in rows
    ]


def test_tiny_updates_survive_bf16(train, data, tmp_path, rows):
    """A step of 1e-6 is far below bf16's resolution, so only fp32 master weights can take it."""
    settings = on_rows(tmp_path, rows, maxSteps=8) | {"optimizer": {"learningRate": 1e-6}}
    exact = train(**settings).weights
    train("mixed", **settings | {"training": settings["training"] | {"precision": "bf16-mixed"}})
    (train.outputs / "mixed/model/trainmaster.json").unlink()
    masters = train("mixed", **settings).weights  # exported again from the checkpoint, now unrounded
    start = load_file(data / "llama/model.safetensors")
    moved, expected = (
        torch.cat([(weights[name] - start[name]).flatten() for name in start]) for weights in (masters, exact)
    )
    assert (moved - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("fp16-mixed", torch.float16)])
def test_mixed_precision_follows_fp32(train, precision, dtype):
    result, exact = train(ranks=2, training={"precision": precision}), train()
    assert result.losses == pytest.approx(exact.losses, abs=0.03)
    assert result.column("gradNorm") == pytest.approx(exact.column("gradNorm"), rel=0.05)
    assert {tensor.dtype for tensor in result.weights.values()} == {dtype}
    assert not result.report.warnings


def test_a_diverged_step_is_neither_taken_nor_saved(train):
    result = train(optimizer={"learningRate": 1e30}, checkpoints={"everySteps": 1}, expect="NonFiniteLoss")
    assert result.report.checkpoints.latest.step == len(result.losses) < 4
