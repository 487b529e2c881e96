"""No order of events and operator restarts gives two live attempts, a lost outcome or an endless retry."""

from dataclasses import replace
from datetime import timedelta

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.unit.simulation import Simulation
from trainmaster.api.reasons import Reason, Retry
from trainmaster.api.report import Outcome
from trainmaster.reconcile.preparation import is_done

LIMIT = 2
RANKS = st.sampled_from([(0,), (1,), (0, 1)])
WORDS = st.sampled_from([None, "Completed", "Crashed", "CollectiveFailed", "Preempted", "BadData", "Stalled"])
EDITS = [{"image": "b"}, *({"runPolicy": {"suspend": value}} for value in (True, False))]
EDITS += [{"parallelism": {"tensor": value}} for value in (3, None)]  # 3 is refused
has_pods = precondition(lambda self: self.sim.status.last_attempt)


class AnyOrder(RuleBasedStateMachine):
    @initialize(prepare=st.sampled_from(["never", "always"]))
    def apply(self, prepare):
        self.sim = Simulation(runPolicy={"backoffLimit": LIMIT, "prepare": prepare})
        self.ends = {}
        self.faults_since_edit = 0

    @rule(acts=st.sampled_from([True, True, False]), times=st.integers(1, 3))
    def passes(self, acts, times):
        """Without `acts`, the operator dies between its status write and its actions."""
        for _ in range(times):
            self._one_pass(acts)

    def _one_pass(self, acts):
        sim, live = self.sim, self.sim.status.live_attempt
        current = live and live.spec_digest == sim.job.spec.pod_digest() == sim.status.accepted_digest
        accepted = sim.status.accepted_digest
        said = [pod.exit.outcome.reason for pod in self._pods() if pod.exit and pod.exit.outcome]
        decision = sim.decide(acts)
        if live and live.child_uid and sim.job.spec.parallelism.tensor and live.spec_digest == accepted:
            assert sim.status.last_attempt.reason != "SpecChanged", "a bad edit stops nothing"
        if current and "Completed" in said and live.key > 0:
            assert sim.status.phase == "Succeeded"
        elif current and "Completed" in said:
            assert (sim.status.preparation.reason, sim.status.finished) == ("Prepared", False)
        elif current and "BadData" in said:
            assert sim.state == ("Failed", "BadData")
        if decision.create:
            assert decision.create == sim.status.live_attempt, "an attempt is recorded before it is made"
        if not live and (new := sim.status.live_attempt) and sim.job.spec.run_policy.prepare == "always":
            assert (new.key > 0) == is_done(decision.job.spec, sim.status), "it is prepared first, and only once"
        for attempt in filter(None, [*sim.status.attempts, sim.status.preparation]):
            if attempt.reason and attempt.key not in self.ends:
                self.ends[attempt.key] = attempt.reason
                self.faults_since_edit += Reason(attempt.reason).retry is Retry.COUNTED
            assert self.ends.get(attempt.key) == attempt.reason, "an outcome, once stored, stays"
        assert all(child.attempt in self.ends for child in decision.delete), "and is stored before its child goes"

    def _pods(self, ranks=(0, 1)):
        last = self.sim.status.last_attempt
        own = (pod for pod in self.sim.pods if last and pod.attempt == last.key and pod.node_rank in ranks)
        return list({pod.node_rank: pod for pod in own}.values())  # the newest of each node

    def _running(self, ranks):
        return [pod.node_rank for pod in self._pods(ranks) if pod.is_alive(self.sim.now)]

    @rule(seconds=st.sampled_from([1, 11, 20, 130]))
    def time_passes(self, seconds):
        self.sim.now += timedelta(seconds=seconds)

    @has_pods
    @rule(ranks=RANKS)
    def pods_start(self, ranks):
        self.sim.change_pods(*ranks, started=True)

    @has_pods
    @rule(ranks=RANKS, word=WORDS)
    def pods_end(self, ranks, word):
        self.sim.end(*self._running(ranks), reason=word)

    @has_pods
    @rule(ranks=RANKS)
    def pods_are_evicted(self, ranks):
        grace = self.sim.now + timedelta(minutes=2)
        self.sim.change_pods(*self._running(ranks), disruption=Outcome.of(Reason.PREEMPTED, ""), delete_by=grace)

    @has_pods
    @rule(ranks=RANKS)
    def a_node_is_cut_off(self, ranks):
        self.sim.change_pods(*self._running(ranks), unreachable_since=self.sim.now)

    @has_pods
    @rule(ranks=RANKS)
    def pods_vanish(self, ranks):
        self.sim.change_pods(*ranks, gone=True)

    @rule()
    def the_operator_restarts(self):
        self.sim.pods = [pod for pod in self.sim.pods if not pod.gone]
        self.sim.report = None

    @precondition(lambda self: self.sim.children)
    @rule()
    def someone_deletes_the_child(self):
        child, grace = self.sim.children.pop(), self.sim.now + timedelta(minutes=2)
        self.sim.pods = [
            replace(pod, delete_by=grace) if pod.attempt == child.attempt else pod for pod in self.sim.pods
        ]

    @precondition(lambda self: self.sim.children and self.sim.status.live_attempt)
    @rule()
    def the_queue_takes_it_back_or_admits_it(self):
        (self.sim.resume_child if self.sim.children[-1].suspended else self.sim.suspend_child)()

    @rule(change=st.sampled_from(EDITS))
    def the_job_is_edited(self, change):
        self.sim.change_spec(**change)
        self.faults_since_edit = 0

    @invariant()
    def one_attempt_at_most_is_alive(self):
        assert len({child.attempt for child in self.sim.children}) <= 1
        assert len({pod.attempt for pod in self.sim.pods if pod.is_alive(self.sim.now)}) <= 1
        assert sum(attempt.finished_at is None for attempt in self.sim.status.attempts) <= 1

    @invariant()
    def faults_are_not_retried_past_the_limit(self):
        assert self.faults_since_edit <= LIMIT + 1

    def teardown(self):
        """Whatever came before, a trainer that always crashes brings the job to an end."""
        if not hasattr(self, "sim"):
            return
        self.sim.edit(runPolicy={"suspend": False})
        for _ in range(2 * LIMIT + 6):
            if self.sim.settle(400).status.live_attempt and self.sim.children and self.sim.children[-1].suspended:
                self.sim.resume_child()
            if self.sim.status.last_attempt:
                self.sim.end(*self._running((0, 1)), reason="Crashed")
        assert self.sim.settle().status.finished


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=120, stateful_step_count=50)


class AnyQueueing(RuleBasedStateMachine):
    """With nothing but a queue's suspensions, at any moment and seen or not, the first attempt runs to its end."""

    def __init__(self):
        super().__init__()
        self.sim = Simulation(runPolicy={"backoffLimit": 0}).settle()
        self.child = self.sim.children[0].uid

    @rule()
    def the_operator_looks(self):
        self.sim.decide()

    @rule(seconds=st.sampled_from([1, 20, 50]))
    def time_passes(self, seconds):
        self.sim.now += timedelta(seconds=seconds)

    @rule()
    def the_queue_acts(self):
        (self.sim.resume_child if self.sim.children[0].suspended else self.sim.suspend_child)()

    @rule(ranks=RANKS, word=st.sampled_from([None, "Preempted", "CollectiveFailed"]), gone=st.booleans())
    def pods_move_on(self, ranks, word, gone):
        if not self.sim.children[0].suspended:
            self.sim.change_pods(*ranks, started=True)
        else:
            self.sim.end(*ranks, reason=word).change_pods(*ranks, gone=gone)

    @rule()
    def the_operator_restarts(self):
        self.sim.pods = [pod for pod in self.sim.pods if not pod.gone]

    @invariant()
    def it_keeps_its_child_at_no_cost(self):
        assert ([child.uid for child in self.sim.children], self.sim.reasons) == ([self.child], [None])

    def teardown(self):
        if self.sim.children[0].suspended:
            assert self.sim.settle().status.phase == "Queued"
            self.sim.resume_child()
        assert self.sim.start().status.phase == "Running"
        assert self.sim.end(0, 1, reason="Completed").settle().state == ("Succeeded", "Completed")


TestAnyQueueing = AnyQueueing.TestCase
TestAnyQueueing.settings = settings(max_examples=80, stateful_step_count=30)
