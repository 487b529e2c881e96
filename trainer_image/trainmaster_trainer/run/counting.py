"""Counts what a run will draw from its rows, for the estimate of its cost."""

import random
from collections.abc import Callable
from dataclasses import asdict, replace

from trainmaster.api.report import Plan
from trainmaster.api.spec import Spec
from trainmaster.planning.cost import RowTotals
from trainmaster.planning.sharing import keys_per_token
from trainmaster_trainer.data.batching import Batching
from trainmaster_trainer.data.corpus import Corpus
from trainmaster_trainer.data.examples import SampleRef
from trainmaster_trainer.data.order import Shuffled
from trainmaster_trainer.models.description import ModelDescription
from trainmaster_trainer.output.cache import cached, find_cached
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.runtime import liveness

MOST_COUNTED = 20_000_000  # rows of a source, which take a few minutes
_QUICK = 20_000  # rows, which take a fraction of a second
_DRAWS_FOR_SHARING = 256


def _mean_tokens(draw: Callable[[int], SampleRef], count: int, most: int) -> float:
    """Of `count` draws, or of a sample of `most` of them."""
    places, tokens = range(count) if count <= most else random.Random(0).sample(range(count), _QUICK), 0
    for place in places:
        tokens += sum(size.tokens for size in draw(place).size())
        liveness.tick()
    return tokens / max(1, len(places))


def _stream_tokens(stream: Shuffled, count: int, most: int) -> int:
    rows = len(stream.dataset)
    epochs, rest = divmod(count, rows)
    in_an_epoch = rows * _mean_tokens(lambda index: SampleRef(stream.dataset, index), rows, most) if epochs else 0
    in_the_rest = rest * _mean_tokens(lambda place: stream.draw(count - rest + place), rest, most)
    return epochs * round(in_an_epoch) + round(in_the_rest)


def _rows_to_count(corpus: Corpus) -> int:
    return max(min(count, len(each.dataset)) for each, count in corpus.train.draws_of_each(corpus.total_examples))


def shared_tokens(
    spec: Spec, model: ModelDescription, plan: Plan, draw: Callable[[int], SampleRef], size: int, steps: int
) -> float:
    """The share that is computed only once, in a few steps of that size."""
    per_row = spec.kind.examples_per_row
    batching = Batching(0, plan.data_parallel, plan.micro_batch_size * per_row, model.sequence_length, True)
    batching = replace(
        batching,
        keeps_groups=per_row > 1 and not spec.kind.embeds,
        is_distinct=spec.kind.embeds,
        keys_per_token=keys_per_token(model.shape),
    )
    batches = [batching.rank_batch([draw(step * size + each) for each in range(size)]) for step in range(steps)]
    return 1 - sum(each.computed.tokens for each in batches) / sum(sum(each.lengths) for each in batches)


def count_rows(spec: Spec, model: ModelDescription, plan: Plan, corpus: Corpus, most: int) -> RowTotals:
    """Past `most` rows, a source is sampled."""
    train, examples = corpus.train, corpus.total_examples
    if spec.kind.reads_documents:  # all examples have one length
        return RowTotals(train.epoch_size, examples, examples * train.draw(0).size()[0].tokens, True, 0)
    tokens = sum(_stream_tokens(stream, count, most) for stream, count in train.draws_of_each(examples))
    size, shared = min(corpus.batch_size, examples, _DRAWS_FOR_SHARING), 0.0
    if spec.grpo:
        shared = (1 - 1 / spec.grpo.generations) * bool(plan.share_prefixes)
    elif plan.share_prefixes:
        shared = shared_tokens(spec, model, plan, train.draw, size, min(examples, _DRAWS_FOR_SHARING) // size)
    return RowTotals(train.epoch_size, examples, tokens, _rows_to_count(corpus) <= most, shared)


def counted_once(
    spec: Spec, model: ModelDescription, plan: Plan, corpus: Corpus, output: OutputFolder, holds_gpus: bool
) -> RowTotals:
    """GPUs do not wait for a count that no preparation has left for them: a sample does."""
    if spec.kind.reads_documents or _rows_to_count(corpus) <= _QUICK:
        return count_rows(spec, model, plan, corpus, _QUICK)
    key = digest("totals", corpus.keys, spec.data.to_json(), spec.training.seed, corpus.total_examples)
    if holds_gpus and not find_cached(output, key):
        return count_rows(spec, model, plan, corpus, _QUICK)
    return RowTotals(**cached(output, key, lambda _: asdict(count_rows(spec, model, plan, corpus, MOST_COUNTED)))[1])
