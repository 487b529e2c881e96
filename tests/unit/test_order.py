import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import job
from trainmaster_trainer.data.balancing import assign_packed, assign_padded
from trainmaster_trainer.data.order import Blend, Shuffled, permute
from trainmaster_trainer.training.schedule import Schedule

LENGTHS = st.lists(st.integers(1, 100), min_size=1, max_size=60)


@given(st.integers(1, 300), st.integers(0, 2**63))
def test_a_permutation_holds_each_index_once(size, seed):
    assert sorted(permute(index, size, seed) for index in range(size)) == list(range(size))


def test_the_order_never_changes():
    """A run that resumes under a later release must see the examples that it would have seen."""
    stream = Shuffled(range(6), seed=42)
    assert [stream.draw(position).index for position in range(12)] == [2, 5, 4, 0, 1, 3, 3, 2, 4, 5, 0, 1]


@given(LENGTHS, st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_each_example_is_dealt_once_and_all_ranks_make_equally_many_passes(lengths, ranks, size, multiple, packed):
    hands = (
        assign_packed(lengths, ranks, 100 * size, multiple) if packed else assign_padded(lengths, ranks, size, multiple)
    )
    batches = [batch for hand in hands for batch in hand]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert [len(hand) for hand in hands] == [len(hands[0])] * ranks
    assert len(hands[0]) % multiple == 0
    assert all(sum(lengths[index] if packed else 100 for index in batch) <= 100 * size for batch in batches)


@pytest.mark.parametrize(
    ("optimizer", "rates"),
    [
        ({"warmupSteps": 20}, {1: 0.05, 20: 1, 60: 0.55, 100: 0.1}),
        ({}, {1: 0.2, 5: 1, 100: 0.1}),
        ({"warmupFraction": 0, "schedule": "linear", "minLearningRate": 0}, {25: 0.75, 100: 0}),
        ({"warmupSteps": 0, "decaySteps": 10}, {5: 0.55, 10: 0.1, 50: 0.1}),
        ({"warmupSteps": 2, "schedule": "constant"}, {1: 0.5, 100: 1}),
    ],
)
def test_learning_rates(optimizer, rates):
    schedule = Schedule.of(job(optimizer={"learningRate": 1} | optimizer).spec, max_steps=100)
    assert {step: schedule.rate(step) for step in rates} == pytest.approx(rates)


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=5))
def test_a_blend_keeps_its_proportions_and_skips_no_example(weights):
    datasets = [range(1000) for _ in weights]
    blend = Blend([Shuffled(dataset, 1) for dataset in datasets], weights)
    draws = [blend.draw(position) for position in range(200)]
    for dataset, weight in zip(datasets, weights, strict=True):
        own = [draw.index for draw in draws if draw.dataset is dataset]
        assert abs(len(own) - 200 * weight / sum(weights)) <= len(weights)
        assert own == [Shuffled(dataset, 1).draw(position).index for position in range(len(own))]
