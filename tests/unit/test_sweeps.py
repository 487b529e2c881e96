import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.jobs import job
from tests.unit.simulation import Simulation
from trainmaster.api.documents import InvalidManifest
from trainmaster.planning.sweeps import rungs
from trainmaster_trainer.output.sweep_record import Rung, SweepRecord, TrialRecord
from trainmaster_trainer.run.halving import standing

HELD_OUT = {"data": {"validationFraction": 0.1}}


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"optimizer.learningRat": [1, 2]}, "optimizer.learningRat: unknown field; did you mean learningRate"),
        ({"optimiser.learningRate": [1, 2]}, "optimiser: unknown field"),
        ({"optimizer.learningRate": [1, -1]}, "optimizer.learningRate: -1, .*greater than 0"),
        ({"lora.rank": [4, "many"]}, 'lora.rank: "many"'),
        ({"lora.rank": list(range(1, 14)), "lora.alpha": [1, 2, 3, 4, 5]}, "65 trials, and a sweep may have 64"),
        ({"lora.rank": [4, 4]}, "a value twice"),
        ({"lora": [{}], "lora.rank": [4]}, "also set by"),
        ({"resources.nodes": [1, 2]}, "resources.nodes is the same for all trials"),
        ({"data.train[3].weight": [1]}, "no entry 3"),
        ({"lora.from": ["a", "b"]}, "other models"),
        ({"training.seed": [1, 2]}, "other rows"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_by_name(parameters, words):
    with pytest.raises(InvalidManifest, match=f"spec.sweep.parameters: .*{words}"):
        job(sweep={"parameters": parameters}, **HELD_OUT)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sweep": {"parameters": {"training.microBatchSize": [1, 32]}}}, "trial 1 (training.microBatchSize: 32)"),
        ({"sweep": {"parameters": {"lora.rank": [4]}, "metric": "f1"}}, "sweep.metric: this job has no score f1"),
        ({"evaluation": {"require": {"los": {"atMost": 1}}}}, "Did you mean loss?"),
    ],
)
def test_every_trial_and_score_is_checked_before_any_pod(changes, words):
    large = {"model": {"preset": "llama3.2-1b"}, "resources": {"nodes": 1, "gpu": {"type": "l4"}}, "lora": {}}
    sim = Simulation(**large, training={"activationCheckpointing": "none"}, **HELD_OUT, **changes).settle()
    assert (sim.status.phase, sim.status.attempts, words in sim.status.message) == ("Failed", [], True)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 8)), min_size=1, max_size=20))
def test_halving_finds_the_best_trial_that_is_never_lost(trials):
    """Each has one score throughout, and is lost at a comparison, which may be past the last."""
    counts = [count for _, count in rungs(len(trials), True)]
    record, turns = SweepRecord(metric="loss", fingerprint={}, trials=[TrialRecord(settings={}) for _ in trials]), 0
    while (now := standing(record, counts)).next:
        (number, rung), turns = now.next, turns + 1
        if trials[number][1] == rung:
            record.trials[number].problem = "lost"
        else:
            record.trials[number].rungs.append(Rung(step=rung, score=trials[number][0], measured={}))
    sound = [score for score, lost_at in trials if lost_at >= len(counts)]
    assert [trials[number][0] for number in now.left[:1]] == sorted(sound)[:1]
    assert len(sound) < len(trials) or turns == sum(counts)
