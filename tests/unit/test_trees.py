import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import job
from tests.support.trees import random_sequences
from trainmaster.planning.plan import Planner
from trainmaster_trainer.data.tree_balancing import assign_trees
from trainmaster_trainer.data.trees import Forest, tree_size

SEQUENCES = st.builds(random_sequences, st.randoms(use_true_random=True), st.integers(1, 40), st.sampled_from([3, 401]))


@given(SEQUENCES)
def test_a_forest_holds_each_distinct_prefix_once_and_gives_every_sequence_back(sequences):
    forest = Forest.of(arrays := list(map(np.array, sequences)))
    prefixes = {tuple(each[: end + 1]) for each in sequences for end in range(len(each))}
    assert len(forest.tokens) == tree_size(arrays) == len(prefixes)
    for sequence, path in zip(sequences, forest.paths, strict=True):
        assert (forest.tokens[path].tolist(), forest.positions[path].tolist()) == (sequence, list(range(len(sequence))))
    own = [branch[-length:] for branch, length in zip(forest.branches, forest.lengths, strict=True)]
    assert np.concatenate(own).tolist() == list(range(len(prefixes)))


@given(SEQUENCES, st.integers(1, 4), st.integers(1, 3), st.integers(1, 2))
def test_each_unit_is_in_one_pass_and_no_pass_outgrows_its_room(sequences, ranks, size, per_unit):
    units = [list(map(np.array, sequences[start : start + per_unit])) for start in range(0, len(sequences), per_unit)]
    capacity = 60 * size * per_unit
    micro_batches = assign_trees(units, ranks, capacity, 2 * capacity)
    assert sorted(index for own in micro_batches for pack in own for index in pack) == list(range(len(units)))
    assert len({len(own) for own in micro_batches}) == 1
    for pack in ([each for index in pack for each in units[index]] for own in micro_batches for pack in own):
        assert tree_size(pack) <= capacity
        assert sum(map(len, pack)) <= 2 * capacity


@pytest.mark.parametrize("prompts", [1, 2, 4])
def test_examples_with_one_prompt_meet_and_the_ranks_compute_equally_much(prompts):
    units = [[np.array([number % prompts] * 100 + [9 + number] * 10)] for number in range(16)]
    loads = [
        [tree_size([units[index][0] for index in pack]) for pack in own] for own in assign_trees(units, 2, 400, 2400)
    ]
    assert loads == [[max(1, prompts // 2) * 100 + 80]] * 2


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({}, None),
        ({"training": {"sharePrefixes": False}}, "is false"),
        ({"training": {"packing": False}}, "packing is false"),
        ({"lora": {"dropout": 0.1}}, "lora.dropout"),
        ({"model": {"preset": "gpt-124m"}}, "dropout"),
        ({"model": {"preset": "gpt-124m"}, "task": "preference"}, None),
        ({"model": {"preset": "llama3-8b", "config": {"attention_dropout": 0.1}}}, "attention_dropout"),
        ({"model": {"preset": "bert-110m"}, "task": "classify"}, "encoder"),
        ({"parallelism": {"engine": "megatron"}}, "only the fsdp2"),
    ],
)
def test_the_plan_says_why_prefixes_are_not_shared(changes, why):
    plan = Planner.of(job(**changes).spec).verdict().plan
    assert plan.share_prefixes == (why is None)
    assert why is None or why in plan.why_not_shared
