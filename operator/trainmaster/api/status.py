"""The TrainingJob's status: everything the operator remembers about a job."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from trainmaster.api.base import Json, Record
from trainmaster.api.placement import Launcher
from trainmaster.api.report import MountedInputs, Plan, StageSeconds, TrainerStatus

SPARE_KEYS = 10**9  # above those of all attempts
Phase = Literal["Pending", "Queued", "Starting", "Running", "Restarting", "Suspended", "Succeeded", "Failed"]


class Condition(Record):
    type: str = Field(description="Ready, Succeeded, Reconciling or Stalled.")
    status: Literal["True", "False", "Unknown"] = Field(description="Whether it holds.")
    reason: str = Field(description="Why, in one word.")
    message: str = Field(description="Why, for a person.")
    observed_generation: int = Field(description="The generation that it describes.")
    last_transition_time: datetime = Field(description="When its status last changed.")


class Spares(Record):
    """Idle pods that ask for the missing nodes, so that training stops only once those are there."""

    asked_at: datetime | None = Field(None, description="Since when spare pods exist.")
    started_at: datetime | None = Field(None, description="When the first of them started.")
    released_at: datetime | None = Field(None, description="When they were last given up, as too few to be of use.")


class Attempt(Record):
    number: int = Field(description="Counts from 1.")
    name: str = Field(description="Name of its child.")
    launcher: Launcher = Field(description="The kind of its child.")
    nodes: int = Field(description="Number of pods.")
    gpus: int = Field(0, description="GPUs of all its pods.")
    spec_digest: str = Field(description="Identifies the spec that its pods run.")
    output: str = Field(description="The folder that it writes to.")
    created_at: datetime = Field(description="When it was decided on.")
    child_uid: str | None = Field(None, description="UID of its child, once that is queued or has started a pod.")
    queue: str | None = Field(None, description="Kueue's LocalQueue, if it is in one.")
    queue_digest: str | None = Field(None, description="Identifies the labels and annotations that Kueue was given.")
    queued_at: datetime | None = Field(None, description="When its queue last took it back.")
    requeues: int | None = Field(None, description="How often its queue took it back after its pods had started.")
    admitted_at: datetime | None = Field(None, description="When it began to wait for pods; unset while it is queued.")
    partial_since: datetime | None = Field(None, description="Since when only some of its pods have had a node.")
    node_counts: list[int] | None = Field(
        None, description="Under resources.minNodes, the sizes that the job may have."
    )
    next_nodes: int | None = Field(None, description="The size of the next attempt, if it ended for another one.")
    spares: Spares | None = Field(None, description="Its search for the nodes that it lacks.")
    started_at: datetime | None = Field(None, description="When all its pods had started.")
    pods_digest: str | None = Field(None, description="Identifies those pods, so that a replaced one is noticed.")
    pods_created_at: datetime | None = Field(None, description="When the first of those pods was made.")
    child_generation: int | None = Field(None, description="Its child's generation then, which a suspension raises.")
    advanced_at: datetime | None = Field(None, description="When it was last seen to finish a step.")
    restarts: int = Field(0, description="Restarts of its ranks within its pods.")
    last_restart: str | None = Field(None, description="The cause of the last of them.")
    finished_at: datetime | None = Field(None, description="When it ended.")
    reason: str | None = Field(None, description="Why it ended, in one word.")
    message: str | None = Field(None, description="Why it ended, for a person.")
    faulty_node: str | None = Field(None, description="The node on which its fault began, if a node may be to blame.")
    last_step: int | None = Field(None, description="The last step that it finished.")
    signature: str | None = Field(None, description="Identifies the Python error that ended it, and the step.")
    stage_seconds: StageSeconds | None = Field(None, description="What its present pods have spent their time on.")
    cost_stage: str | None = Field(None, description="Which of those stages they were last seen in.")

    @property
    def key(self) -> int:
        """Tells its child and pods from all others of the job."""
        return self.number

    @property
    def spare_key(self) -> int:
        return SPARE_KEYS + self.number


class Preparation(Attempt):
    after_attempt: int = Field(description="The number of the last attempt before it, or 0.")
    inputs_digest: str = Field(description="Identifies the parts of the spec that its result depends on.")
    settings_digest: str | None = Field(None, description="Identifies spec.preparation, if that is set.")
    reach: MountedInputs = Field(description="What it can get at without taking a volume away from the GPUs' nodes.")
    plan: Plan | None = Field(None, description="The plan that it made, from the model's config and the data.")

    @property
    def key(self) -> int:
        return -self.number


class RefusedEdit(Record):
    generation: int = Field(description="The generation that was refused.")
    reason: str = Field(description="Why, in one word.")
    message: str = Field(description="Why, and what to change.")


class Source(Record):
    job: str = Field(description="The TrainingJob that job:// names.")
    model: str | None = Field(None, description="Its whole model, if it left one.")
    adapter: str | None = Field(None, description="Its adapter, if it left one.")
    commits: dict[str, str] = Field({}, description="What each of those folders held when it was pinned.")
    spec: Json = Field({}, description="The parts of its spec that follow its result. Secrets only by their names.")
    outdated: bool | None = Field(
        None, description="It has been trained again since. This job keeps to what it pinned."
    )


class Cost(Record):
    currency: str = Field(description="Of the admin's prices.")
    gpu_hour: float = Field(description="The price of one of the job's GPUs for an hour.")
    estimated: float | None = Field(None, description="plan.gpuHours at that price; of a sweep, for all trials.")


class PodIdentity(Record):
    """With the operator's and the admin's defaults, which a client cannot know."""

    image: str = Field(description="The trainer image.")
    spec: Json = Field({}, description="The pods' service account, pull secrets and user.")
    labels: dict[str, str] = Field({}, description="Those that give a pod its cloud identity.")


class Status(TrainerStatus):
    observed_generation: int = Field(-1, description="The generation that this status describes.")
    phase: Phase = Field("Pending", description="Where the job is in its life.")
    reason: str = Field("Created", description="What is happening or what went wrong, in one word.")
    message: str = Field("", description="What is happening, or what went wrong and what to change.")
    conditions: list[Condition] = Field([], description="For kubectl wait and GitOps tools.")
    sources: list[Source] | None = Field(None, description="What each job that this one names had committed.")
    attempts: list[Attempt] = Field([], description="The last ten attempts, oldest first.")
    preparation: Preparation | None = Field(None, description="The last run of the pod that does what needs no GPU.")
    not_prepared: str | None = Field(None, description="What preparation left out, and why.")
    failures: int = Field(0, description="Faults counted against runPolicy.backoffLimit.")
    active_seconds: int = Field(0, description="Time that ended attempts ran, counted against activeDeadline.")
    gpu_seconds: int = Field(0, description="That time, on each of their GPUs.")
    gpu_seconds_by_stage: dict[str, int] | None = Field(
        None, description="Those by starting, loading, compiling, training, evaluating, saving and redone."
    )
    cost: Cost | None = Field(None, description="What the run will cost, if the admin has priced its GPUs.")
    restarts: int = Field(0, description="Times that its pods were replaced, and restarts within them.")
    goodput: float | None = Field(
        None, description="Share of the time that pods ran which went into steps that were kept."
    )
    avoided_nodes: list[str] | None = Field(
        None, description="Nodes that failed twice. New pods go elsewhere if they can."
    )
    pod_identity: PodIdentity | None = Field(
        None, description="What the last attempt's pods ran as. `trainmaster logs` reads the output as the same."
    )
    finished_at: datetime | None = Field(None, description="When the job succeeded or failed.")
    refused_edit: RefusedEdit | None = Field(
        None, description="Set while the present spec cannot run, and the job goes on with acceptedSpec."
    )
    accepted_spec: Json | None = Field(
        None, description="The last spec that passed the checks, without env and podTemplate, which may hold secrets."
    )
    accepted_digest: str | None = Field(None, description="Identifies that spec, with its env and podTemplate.")

    @property
    def pinned_commits(self) -> dict[str, str]:
        """For each folder of its sources, what it held when it was pinned."""
        return {folder: digest for each in self.sources or () for folder, digest in each.commits.items()}

    @property
    def last_training(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def last_attempt(self) -> Attempt | None:
        """To train or to prepare. Both are followed in the same way."""
        training, preparation = self.last_training, self.preparation
        return (
            preparation
            if preparation and preparation.after_attempt == (training.number if training else 0)
            else training
        )

    @property
    def live_attempt(self) -> Attempt | None:
        last = self.last_attempt
        return last if last and last.finished_at is None else None

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")
