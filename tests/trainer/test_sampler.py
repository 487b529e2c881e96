"""The sampler against plain transformers' forward pass, in this process."""

import numpy as np
import pytest
import torch
import transformers

from tests.support import architectures
from tests.support.architectures import FAMILIES, save_tiny
from tests.support.marks import sampled
from trainmaster_trainer.sampling.base import Request
from trainmaster_trainer.sampling.choosing import choose
from trainmaster_trainer.sampling.sampler import Sampler

STOPS = list(range(0, 401, 12))  # so that answers end at all lengths
KINDS = [kind for kind in FAMILIES.values() if kind != "phi3"]  # whose RoPE changes with the final length


def requests_of(count=5, width=4):
    rolls = np.random.default_rng(0)
    shared = rolls.integers(1, 300, 7).tolist()
    prompts = [shared * (row % 2) + rolls.integers(1, 300, 1 + 4 * row).tolist() for row in range(count)]
    return [
        Request(prompt, 40 - 9 * (row % 3), tuple(range(10 * row, 10 * row + width)))
        for row, prompt in enumerate(prompts)
    ]


def load(data, name):
    return transformers.AutoModelForCausalLM.from_pretrained(data / name).eval()


@torch.no_grad()
def assert_are_the_models(model, requests, answers, temperature):
    for request, own in zip(requests, answers, strict=True):
        for answer in own:
            tokens = torch.tensor([request.prompt + answer.tokens])
            logits = model(input_ids=tokens).logits[0, len(request.prompt) - 1 : -1] / temperature
            expected = torch.distributions.Categorical(logits=logits)
            assert answer.log_probs == pytest.approx(expected.log_prob(torch.tensor(answer.tokens)).numpy(), abs=2e-5)
            assert answer.entropy == pytest.approx(float(expected.entropy().sum()), rel=1e-5)
            assert not set(answer.tokens[:-1]) & set(STOPS)
            assert answer.is_cut == (answer.tokens[-1] not in STOPS)
            assert len(answer.tokens) == request.most_tokens or not answer.is_cut


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize(
    ("name", "is_plain"), [("llama", 0), ("gpt2", 0), ("mistral", 0), ("granite", 0), ("gemma2", 1), ("bloom", 1)]
)
def test_its_probabilities_are_the_models(data, name, is_plain, temperature):
    sampler, requests = Sampler(model := load(data, name), STOPS), requests_of()
    assert bool(sampler.why_plain) == is_plain
    answers = sampler.answers(requests, temperature)
    assert len({len(each.tokens) for own in answers for each in own}) > 5
    assert_are_the_models(model, requests, answers, temperature)


@pytest.mark.parametrize("kind", sampled(KINDS, "gemma3", "gemma4", "deepseek_v3", "qwen3_moe", "qwen3_next"))
def test_each_family(kind, tmp_path):
    save_tiny(kind, tmp_path)
    model, requests = architectures.load(tmp_path).eval(), requests_of(3, 2)
    assert_are_the_models(model, requests, Sampler(model, STOPS).answers(requests, 0.7), 0.7)


def test_no_batching_changes_an_answer_nor_does_the_plain_path(data):
    sampler, requests = Sampler(load(data, "llama"), STOPS), requests_of()
    together = [each.tokens for own in sampler.answers(requests, 1.0) for each in own]
    alone = [Request(each.prompt, each.most_tokens, (seed,)) for each in requests for seed in each.seeds]
    assert [sampler.answers([each], 1.0)[0][0].tokens for each in alone] == together
    sampler.why_plain = "it is asked to"
    assert [each.tokens for own in sampler.answers(requests, 1.0) for each in own] == together
    assert len(set(map(tuple, together))) > len(together) - 3


def test_a_prompt_is_computed_once_and_an_answer_that_has_ended_no_more(data):
    sampler, requests, fed = Sampler(model := load(data, "llama"), STOPS), requests_of(), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    answers = sampler.answers(requests, 1.0)
    assert fed[0] == sum(len(each.prompt) for each in requests) - 7
    assert sum(fed[1:]) == sum(len(each.tokens) - 1 for own in answers for each in own)


def test_greedy_answers_are_those_of_generate(data):
    model, requests = load(data, "qwen2"), requests_of(width=1)
    for request, (answer,) in zip(requests, Sampler(model, STOPS).answers(requests, 0), strict=True):
        options = {"max_new_tokens": request.most_tokens, "do_sample": False, "eos_token_id": STOPS, "pad_token_id": 0}
        assert model.generate(torch.tensor([request.prompt]), **options)[0].tolist() == request.prompt + answer.tokens


@pytest.mark.parametrize("over", ["seeds", "places"])
def test_tokens_are_drawn_as_often_as_they_are_likely(over):
    logits, count = torch.randn(23, generator=torch.Generator().manual_seed(0)), 20_000
    logits[5] = -torch.inf
    seeds, places = torch.arange(count), torch.zeros(count, 1, dtype=torch.int64)
    seeds, places = (seeds, places) if over == "seeds" else (places[:, 0], seeds[:, None])
    drawn = choose(logits.expand(count, -1), 0.7, seeds, places)[0].bincount(minlength=23)
    expected = count * (logits / 0.7).softmax(dim=0)
    assert drawn[5] == 0
    assert ((drawn - expected) ** 2 / expected).nansum() < 47  # chi-squared with 21 degrees passes it once in 1,000
