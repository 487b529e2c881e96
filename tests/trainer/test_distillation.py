from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support import hooks, reference
from tests.support.jobs import merged, read_rows
from tests.support.models import tiny_tokenizer
from tests.support.training import DISTILL

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("student", "teacher"), [("llama", "gpt2"), ("llama", "gemma2"), ("gemma2", "granite")])
def test_two_ranks_follow_a_plain_loop_in_chunks_whichever_model_is_packed(train, data, student, teacher):
    def loss_of(model, examples):
        soft = []
        for tokens, labels in examples:
            ours, theirs = (each(tokens).logits[0, :-1][labels[0, 1:] != -100] / 2 for each in (model, frozen))
            soft.append((theirs.softmax(-1) * (theirs.log_softmax(-1) - F.log_softmax(ours, -1))).sum(-1))
        return 0.7 * 4 * torch.cat(soft).mean() + 0.3 * reference.mean_loss(model, examples)

    stated = {"teacher": {"source": f"pvc://data/{teacher}"}, "temperature": 2, "hardWeight": 0.3}
    chunks = partial(hooks.set_constant, "engines.fsdp2.outputs", "DISTILLED_LOGITS", 3 * 401)
    result = train(
        ranks=2, hook=chunks, **DISTILL | {"distillation": stated, "model": {"source": f"pvc://data/{student}"}}
    )
    (model, tokenizer), frozen = reference.load(data / student), reference.load(data / teacher)[0].requires_grad_(False)
    examples = [reference.labelled(tokenizer, row) for row in read_rows(data / "labelled.jsonl")]
    losses, norms = reference.train(model, examples, 4, loss_of=loss_of)
    assert result.losses == pytest.approx(losses, abs=1e-4)
    assert result.column("gradNorm") == pytest.approx(norms, rel=1e-3)
    terms = zip(result.column("softLoss"), result.column("hardLoss"), strict=True)
    assert result.losses == pytest.approx([0.7 * soft + 0.3 * hard for soft, hard in terms], abs=1e-5)


def test_a_teacher_with_another_vocabulary_is_refused(train, data, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    for part in (tokenizer, transformers.AutoConfig.from_pretrained(data / "gpt2")):
        part.save_pretrained(tmp_path / "teacher")
    settings = merged(DISTILL, {"distillation": {"teacher": {"source": str(tmp_path / "teacher")}}})
    assert "has another vocabulary" in train(expect="InvalidSpec", **settings).message
