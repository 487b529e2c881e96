"""One pod's ranks, from their start through any restarts to the pod's outcome."""

import math
import signal
import time
from collections import Counter
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Literal

from trainmaster.api.reasons import Reason
from trainmaster.api.report import Assignment, Outcome, Report, root_cause
from trainmaster.api.spec import Spec
from trainmaster.api.units import seconds
from trainmaster_trainer.runtime.channel import LaunchOptions
from trainmaster_trainer.supervisor.link import Link, PeerMessage
from trainmaster_trainer.supervisor.logs import log
from trainmaster_trainer.supervisor.ranks import Rank
from trainmaster_trainer.supervisor.restarts import RestartPolicy
from trainmaster_trainer.supervisor.stalls import find_stall

if TYPE_CHECKING:
    from trainmaster_trainer.supervisor.nsys import Nsys

# After these the other ranks can only hang or fail in a collective. After others they get time to report.
_SUDDEN = (Reason.CRASHED, Reason.GPU_FAULT, Reason.GPU_OUT_OF_MEMORY, Reason.HOST_OUT_OF_MEMORY, Reason.COMPILE_FAILED)
_PEER_SECONDS = 5
_STACK_SECONDS = 1
_OUTCOME_SECONDS = 2  # kept back from the grace period, to write the outcome before the kubelet's SIGKILL
_SILENT_SECONDS = 10  # a save needs every node, so a pod that is stopping waits no longer for one
_ANSWER_SECONDS = 30
_SPARES_AFTER_SECONDS = 10  # of training, so that their imports slow down neither a start nor a short job
_REPORT_SECONDS = 600  # nsys writes its report when its process has ended


class Node:
    def __init__(self, spec: Spec, assignment: Assignment, number: int, nsys: "Nsys | None") -> None:
        self._spec, self._number, self._nsys = spec, number, nsys
        self._events: SimpleQueue[Rank | PeerMessage | Literal["stop"]] = SimpleQueue()
        self.link = Link(number, spec.resources.nodes, f"{assignment.uid}/{assignment.attempt}", self._events.put)
        self._policy = RestartPolicy(spec)
        self._options = self._policy.first_options(assignment.last_step)
        self._last_restart: str | None = None
        self._ranks: list[Rank] = []
        self._spares: dict[int, Rank] = {}
        self._stop_by: float | None = None
        self._peer_has_quit = False
        self._began, self._spent = time.monotonic(), Counter[str]()  # by the ranks before these
        self._reset()

    def _reset(self) -> None:
        self._running = set(self._ranks)
        self._outcomes: list[Outcome] = []  # of all nodes, as far as they have been heard
        self._peers_ended = 0
        self._answer: PeerMessage | None = None
        self._kill_at = math.inf
        self._training_since: float | None = None

    def ask_to_stop(self) -> None:
        self._events.put("stop")

    def has_locked_output(self) -> bool:
        """The ranks go on to the data only once they have."""
        return any(rank.report.stage not in ("Connecting", "Downloading") for rank in self._ranks)

    def report(self) -> Report:
        own = self._ranks[0].report if self._ranks else Report()
        spent = dict(self._spent + Counter(own.stage_seconds)) | {"starting": 0}
        # All that no rank accounts for went into getting ranks started.
        elapsed = self._ranks[0].reported_at - self._began if self._ranks else 0
        rounded = {
            stage: round(value, 1)
            for stage, value in (spent | {"starting": max(0, elapsed - sum(spent.values()))}).items()
        }
        restarts = {"restarts": self._options.restarts, "last_restart": self._last_restart}
        return own.model_copy(update=restarts | {"stage_seconds": rounded})

    def run(self) -> Outcome:
        while True:
            self._ranks = [self._start(local) for local in range(self._spec.resources.ranks_per_node)]
            self._reset()
            self._until(lambda: not self._running)
            if self._stop_by and not any(outcome.cause is Reason.PREEMPTED for outcome in self._outcomes):
                self._outcomes.append(Outcome.of(Reason.PREEMPTED, f"Stopped during {self.report().stage}."))
            options = self._decide() if self.link.is_hub else self._ask()
            cause = root_cause(self._outcomes)
            if options is None:
                return cause.model_copy(update={"report": self.report()})
            self._options, self._last_restart = options, f"{cause.reason}: {cause.message}"[:300]
            log(f"{cause.reason}: {cause.message}\nStarting the ranks again.\n")
            self._note_spent(self._ranks[0])

    def _note_spent(self, rank: Rank) -> None:
        """A stall, for one, lies after the rank's last report."""
        spent, rank.report.stage_seconds = Counter(rank.report.stage_seconds), None
        spent.update({rank.report.cost_stage or "starting": round(time.monotonic() - rank.reported_at)})
        self._spent += spent

    def _start(self, local: int) -> Rank:
        if (spare := self._spares.pop(local, None)) and spare.begin(self._options):
            return spare
        wrapper = self._nsys.wrapper(self._options.restarts) if self._nsys and local == 0 else ()
        return Rank(self._spec.resources, self._number, local, self._events.put, self._options, wrapper=wrapper)

    def _may_go_on(self) -> bool:
        finished = root_cause(self._outcomes).cause.is_success
        return self.link.is_complete and not (finished or self._stop_by or self._peer_has_quit)

    def _decide(self) -> LaunchOptions | None:
        self._until(lambda: self._peers_ended == self.link.peers or not self._may_go_on(), _ANSWER_SECONDS)
        cause = self._policy.judged(root_cause(self._outcomes))
        self._outcomes.append(cause)
        ready = self._peers_ended == self.link.peers and self._may_go_on()
        options = self._policy.next_options(self._options, cause, self.report()) if ready else None
        self._send("again" if options else "quit", cause, options)
        return options

    def _ask(self) -> LaunchOptions | None:
        self._send("ended", root_cause(self._outcomes))
        self._until(lambda: self._answer is not None or not self._may_go_on(), 2 * _ANSWER_SECONDS)
        return self._answer.options if self._answer and self._may_go_on() else None

    def _send(
        self, kind: Literal["halt", "ended", "again", "quit"], outcome: Outcome, options: LaunchOptions | None = None
    ) -> None:
        self.link.send(PeerMessage(kind=kind, restarts=self._options.restarts, outcome=outcome, options=options))

    def _until(self, done: Callable[[], bool], most_seconds: float = math.inf) -> None:
        give_up = time.monotonic() + most_seconds
        while not done() and time.monotonic() < give_up:
            try:
                event = self._events.get(timeout=0.2)
            except Empty:
                event = None
            if isinstance(event, PeerMessage):
                self._receive(event)
            elif event == "stop":
                self._stop()
            elif event in self._running:
                self._rank_ended(event)
            if self._running:
                self._watch()

    def _stop(self) -> None:
        grace = seconds(self._spec.run_policy.grace_period) - _OUTCOME_SECONDS
        self._stop_by = self._stop_by or time.monotonic() + grace
        for rank in self._running:
            rank.signal(signal.SIGTERM)

    def _receive(self, message: PeerMessage) -> None:
        self._peer_has_quit |= message.kind == "quit"
        if message.restarts != self._options.restarts or message.outcome is None:
            return
        if message.kind in ("halt", "quit"):
            self._halt(message.outcome, pass_on=self.link.is_hub)
            return
        self._outcomes.append(message.outcome)
        self._peers_ended += message.kind == "ended"
        self._answer = message if message.kind == "again" else None

    def _rank_ended(self, rank: Rank) -> None:
        self._running.remove(rank)
        if outcome := rank.outcome():
            self._halt(outcome.model_copy(update={"node": self._number}), pass_on=True)
        elif self._stop_by:  # it had nothing to save
            self._halt(Outcome.of(Reason.PREEMPTED, f"Stopped during {rank.report.stage}."), pass_on=True)

    def _halt(self, outcome: Outcome, pass_on: bool) -> None:
        is_news = all(outcome.cause.precedence < known.cause.precedence for known in self._outcomes)
        self._outcomes.append(outcome)
        if not is_news:
            return
        if pass_on:
            self._send("halt", outcome)
        patience = 0 if outcome.cause in _SUDDEN else _PEER_SECONDS
        if outcome.cause is Reason.STALLED:
            patience = _STACK_SECONDS
            for rank in self._running:
                rank.print_stack()
                time.sleep(0.1)  # so that the stacks do not mingle
        elif outcome.cause is Reason.COMPLETED and self._nsys:
            patience = _REPORT_SECONDS
        self._kill_at = min(self._kill_at, time.monotonic() + patience)

    def _watch(self) -> None:
        now, policy = time.monotonic(), self._spec.run_policy
        if self._stop_by and self.link.silence > _SILENT_SECONDS and not self._outcomes:
            self._halt(Outcome.of(Reason.PREEMPTED, "Stopped without saving: a node is gone."), pass_on=True)
            self._kill_at = now
        if not self._outcomes and (
            stall := find_stall(self._running, seconds(policy.stall_timeout), self.link.silence)
        ):
            self._halt(stall.model_copy(update={"node": self._number}), pass_on=True)
        if time.monotonic() >= min(self._kill_at, self._stop_by or math.inf):
            for rank in self._running:
                rank.signal(signal.SIGKILL)
        if (
            self._ranks[0].report.stage == "Training"
            and policy.restarts_in_place
            and not (self._outcomes or self._stop_by)
        ):
            self._training_since = self._training_since or now
            if now > self._training_since + _SPARES_AFTER_SECONDS and not self._spares:
                wanted = range(1 if self._nsys else 0, self._spec.resources.ranks_per_node)
                self._spares = {
                    local: Rank(self._spec.resources, self._number, local, self._events.put, self._options, spare=True)
                    for local in wanted
                }
