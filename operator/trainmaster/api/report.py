"""What the operator tells a trainer, and what the trainer tells back. The operator trusts none of the latter."""

from typing import Annotated, Literal, TypeVar

from pydantic import AwareDatetime, Field, ValidationError, field_validator

from trainmaster.api.base import Json, Record
from trainmaster.api.reasons import Reason, Retry

MOST_NODE_COUNTS = 256
NODES_FILE_VARIABLE = "TRAINMASTER_NODES_FILE"  # set if a queue may admit fewer pods; the file then says how many
ASSIGNMENT_VARIABLE = "TRAINMASTER_ASSIGNMENT"
MODEL_CACHE_VARIABLE = "TRAINMASTER_MODEL_CACHE"
CORES_VARIABLE = "TRAINMASTER_CORES"  # the most that a pod is to keep busy
ROLLOUTS_VARIABLE = "TRAINMASTER_ROLLOUTS"  # the folder that the trainer shares with its vLLM container
REPORT_PORT = 9464
LINK_PORT = 9465  # on node 0, for the other nodes' supervisors
MAX_REPORT_BYTES = 16_384
MAX_OUTCOME_BYTES = 4096  # the kubelet's limit on a termination message
MAX_MESSAGE_LENGTH = 1500

Count = Annotated[int, Field(ge=0, lt=2**63)]
Word = Annotated[str, Field(max_length=64)]
ShortText = Annotated[str, Field(max_length=600)]
Message = Annotated[str, Field(max_length=MAX_MESSAGE_LENGTH)]
Stage = Literal[
    "Connecting", "Downloading", "PreparingData", "LoadingModel", "Training", "Exporting", "Evaluating", "Publishing"
]
CostStage = Literal["starting", "loading", "compiling", "training", "evaluating", "saving", "redone"]
StageSeconds = Annotated[dict[Word, Annotated[float, Field(ge=0, le=1e12)]], Field(max_length=16)]


class MountedInputs(Record):
    """What a preparation can get at. The model's files always are."""

    data: bool = Field(True, description="The data's files.")
    output: bool = Field(True, description="The output folder.")


class Assignment(Record):
    """What one attempt is to do, passed to each pod in an environment variable."""

    format_version: Literal[3] = 3  # raise it with each release: a trainer works only for its own release's operator
    uid: str
    attempt: int
    spec: Json
    volumes: dict[str, str]  # claim -> the folder where it is mounted
    commits: dict[str, str] = {}  # for each folder that another job wrote, what it held when it was pinned
    last_step: int = 0  # the last that an earlier attempt was seen to finish
    preparation: MountedInputs | None = None  # set if it is to do only what needs no GPU


class MemoryParts(Record):
    weights: Count = Field(description="This rank's share of the weights.")
    gradients: Count = Field(description="Gradients that exist at the peak.")
    optimizer: Count = Field(description="Adam's moments, and on Megatron the fp32 masters.")
    activations: Count = Field(description="What is kept for the backward pass, or the keys and values of sampling.")
    logits: Count = Field(description="One chunk of them, with its gradient.")
    gathered: Count = Field(description="Whole layers that FSDP2 has gathered.")
    buffers: Count = Field(description="Gradients on their way to be summed or reduced.")
    context: Count = Field(description="An allowance for CUDA and NCCL, or on CPU for the process.")


class RolloutPlan(Record):
    rows_at_once: Count | None = Field(None, description="Rows whose answers a rank writes together, without vLLM.")
    gpus: Count | None = Field(None, description="GPUs that run vLLM, over all nodes.")
    tensor: Count | None = Field(None, description="How many of them share each copy of the model.")
    memory_per_gpu: Word | None = Field(None, description="The least that each of them needs.")


class Plan(Record):
    engine: Word = Field(description="The engine.")
    gpus: Count = Field(description="GPUs over all nodes.")
    data_parallel: Count = Field(description="Groups of ranks that see different examples.")
    tensor: Count = Field(1, description="Tensor-parallel size.")
    pipeline: Count = Field(1, description="Pipeline stages.")
    virtual_pipeline: Count = Field(1, description="Chunks in each stage.")
    context: Count = Field(1, description="Context-parallel size.")
    expert: Count = Field(1, description="Expert-parallel size.")
    sequence: bool = Field(False, description="Whether sequence parallelism is on.")
    replicate: Count = Field(1, description="Copies of the sharded model.")
    keep_gathered: bool = Field(False, description="Whether weights stay gathered throughout a step.")
    offload_optimizer: bool = Field(False, description="Whether the optimizer's state is in host memory.")
    sequence_length: Count | None = Field(
        None, description="Tokens in a full-length example. Unless it is stated, 2048 until the data has been read."
    )
    micro_batch_size: Count = Field(description="Full-length examples per forward pass.")
    precision: Word = Field(description="Number format.")
    activation_checkpointing: Word = Field(description="What is recomputed in the backward pass.")
    compiled: bool | None = Field(None, description="Whether the model is compiled.")
    share_prefixes: bool | None = Field(None, description="Whether tokens that examples share are computed once.")
    why_not_shared: ShortText | None = Field(None, description="If they are not, the reason.")
    rollouts: RolloutPlan | None = Field(None, description="How the answers of task: grpo are written.")
    variables: Annotated[dict[Word, Word], Field(max_length=8)] | None = Field(
        None, description="Environment variables that this layout needs. The job's own env overrides them."
    )
    node_counts: Annotated[list[Count], Field(max_length=MOST_NODE_COUNTS)] | None = Field(
        None, description="The numbers of nodes, from resources.minNodes up, on which it can run."
    )
    checked: bool | None = Field(None, description="Whether its memory could be estimated, and so its fit checked.")
    why: ShortText | None = Field(None, description="Why this layout was chosen.")
    steps_down: Count | None = Field(None, description="How often it was made smaller because memory ran out.")
    images: Count | None = Field(None, description="Distinct images in the rows.")
    parameters: Count | None = Field(None, description="Of the model. This and the rest need a known architecture.")
    trained_parameters: Count | None = Field(None, description="Those that get gradients.")
    memory_per_gpu: Word | None = Field(None, description="Estimated peak of the fullest rank.")
    memory_available: Word | None = Field(None, description="What a rank has, if that is known.")
    memory_bytes: MemoryParts | None = Field(None, description="The peak, by what holds it.")
    reserved_bytes: Count | None = Field(None, description="The peak with what a GPU's allocator keeps in its cache.")
    host_memory: Word | None = Field(None, description="Estimated need of each pod.")
    pinned_memory: Word | None = Field(None, description="The part of that which is pinned, to save or offload.")
    checkpoint_size: Word | None = Field(None, description="Of one checkpoint.")
    disk: Word | None = Field(None, description="The most that checkpoints and model take in the output.")
    download_bytes: Count | None = Field(None, description="Weights that each pod fetches, as preparation found them.")
    save_time: Word | None = Field(None, description="For one checkpoint, if each node writes 500 MB/s.")
    save_fits_grace_period: bool | None = Field(None, description="Whether that is less than runPolicy.gracePeriod.")
    steps: Count | None = Field(None, description="Of the whole run. For one in epochs, known once the rows are read.")
    examples: Count | None = Field(None, description="That those steps draw.")
    epoch_examples: Count | None = Field(None, description="In one pass over the rows that are trained on.")
    tokens: Count | None = Field(None, description="In those steps, once the rows are read. Unknown for task: grpo.")
    tokens_exact: bool | None = Field(None, description="Whether they were counted, and not scaled up from a part.")
    estimated_time: Word | None = Field(
        None, description="Rough time of those steps. Until the rows are read, every example is taken to be full."
    )
    gpu_hours: float | None = Field(None, description="That time on all the GPUs.")


class Progress(Record):
    step: Count = Field(description="The last finished step.")
    max_steps: Count = Field(description="The step at which the run ends.")
    loss: float | None = Field(None, description="Training loss of the last step.")
    validation_loss: float | None = Field(None, description="The latest validation loss.")
    test_loss: float | None = Field(None, description="The finished model's loss on data.testFraction.")
    metrics: Annotated[dict[Word, float], Field(max_length=32)] | None = Field(
        None, description="The latest of the task's other metrics, by their names in metrics.jsonl."
    )
    tokens_per_second: Count | None = Field(None, description="Real tokens, over all ranks and recent steps.")
    shared_tokens: float | None = Field(None, description="The share of those that needed no computing of their own.")
    mfu: float | None = Field(None, description="The model's FLOP/s as a share of the GPUs' bf16 peak.")
    step_seconds: float | None = Field(None, description="Mean time of the recent steps.")
    data_wait_seconds: float | None = Field(None, description="The part of that time that rank 0 waited for data.")
    peak_memory_bytes: Count | None = Field(
        None, description="The most that rank 0 has held, on its GPU if it has one."
    )
    trained_seconds: float | None = Field(None, description="Time that this job spent on the steps up to this one.")
    eta: Word | None = Field(None, description="Time left at the recent pace.")


class Checkpoint(Record):
    step: Count = Field(description="The step after which it was saved.")
    location: ShortText = Field(description="Its folder.")
    validation_loss: float | None = Field(None, description="If it was validated at that step.")
    saved_at: AwareDatetime | None = Field(None, description="When its step had finished.")


class SavedCheckpoints(Record):
    latest: Checkpoint | None = Field(None, description="Where the next attempt would resume.")
    best: Checkpoint | None = Field(None, description="The kept one with the lowest validation loss.")


class RowCounts(Record):
    kept: Count = Field(0, description="Rows that are used, cut ones included.")
    truncated: Count = Field(0, description="Rows cut to training.sequenceLength.")
    dropped: Count = Field(0, description="Rows left out.")


class DataCounts(Record):
    train: RowCounts | None = Field(None, description="Rows of data.train.")
    validation: RowCounts | None = Field(None, description="Rows of data.validation.")


NamedScores = Annotated[dict[Word, float], Field(max_length=16)]


class Change(Record):
    rows: Count = Field(description="Held-out rows that it was measured on.")
    low: float | None = Field(None, description="Lower end of the paired 95% interval of after less before.")
    high: float | None = Field(None, description="Its upper end. One row gives no interval.")


class Scores(Record):
    before: NamedScores | None = Field(None, description="Of the model as it started.")
    after: NamedScores | None = Field(None, description="Of the exported model.")
    change: Annotated[dict[Word, Change], Field(max_length=16)] | None = Field(
        None, description="For each score, how much it changed."
    )
    verdict: Literal["better", "worse", "unclear"] | None = Field(
        None, description="Whether the interval of the main score shows a change."
    )
    summary: ShortText | None = Field(None, description="The main ones in a line.")


class SweepStatus(Record):
    trials: Count = Field(description="How many there are.")
    left: Count = Field(description="Those that have been neither stopped nor lost.")
    running: Count | None = Field(None, description="The one that progress and checkpoints describe.")
    best: Count | None = Field(None, description="The winner, once there is one.")
    settings: ShortText | None = Field(None, description="The settings of the one that runs, or of the winner.")
    other_seconds: float = Field(0.0, description="Time that went into the steps of the other trials.")


class Commits(Record):
    model: Word | None = Field(None, description="Identifies the weights in model/.")
    adapter: Word | None = Field(None, description="Identifies the weights in adapter/.")
    base: Word | None = Field(None, description="The commit of the hub model that it was trained from.")


class TrainerStatus(Record):
    """The part of a trainer's report that is copied into status."""

    plan: Plan | None = Field(None, description="How the job is laid out.")
    progress: Progress | None = Field(None, description="How far training has come.")
    checkpoints: SavedCheckpoints | None = Field(None, description="Committed checkpoints.")
    data: DataCounts | None = Field(None, description="What became of the rows.")
    warnings: list[Message] | None = Field(None, max_length=8, description="What deserves a look, but stops nothing.")
    lost_steps: Count | None = Field(None, description="Finished steps that had to be done again after faults.")
    model: ShortText | None = Field(None, description="The trained model or adapter, once it is committed.")
    commits: Commits | None = Field(None, description="What jobs that name this one pin.")
    sweep: SweepStatus | None = Field(None, description="How far a sweep has come.")
    evaluation: Scores | None = Field(None, description="The validation metrics, and those of evaluation.generate.")
    report_page: ShortText | None = Field(None, description="The run's report.html, once it is written.")
    published: ShortText | None = Field(None, description="The hub repository and commit that hold the result.")


R = TypeVar("R", bound=Record)


def _parsed(model: type[R], content: str | bytes) -> R | None:
    try:
        return model.model_validate_json(content)
    except ValidationError:
        return None


class Report(TrainerStatus):
    stage: Stage = "Connecting"
    restarts: Count = 0  # of the ranks, within these pods
    last_restart: ShortText | None = None  # why
    rows_read: Count | None = None  # so far, while it prepares data
    stage_seconds: StageSeconds | None = None  # of these pods, by CostStage
    cost_stage: Word | None = None  # the one that they are in

    @classmethod
    def parse(cls, body: bytes) -> "Report | None":
        return _parsed(cls, body) if len(body) <= MAX_REPORT_BYTES else None


class Outcome(Record):
    """How a pod ended, as its termination message says."""

    reason: Word
    message: Message
    report: Report | None = None
    node: Count | None = None  # where the fault began, which may be another pod
    signature: Word | None = None  # of an error of the program's own, with its step
    final: bool | None = None  # no retry can help, whatever the reason would mean otherwise

    @field_validator("reason")
    @classmethod
    def _known(cls, word: str) -> str:
        return Reason(word).value

    @classmethod
    def of(cls, reason: Reason, message: str) -> "Outcome":
        # Lone surrogates (from undecodable file names) cannot be written as JSON.
        return cls(reason=reason.value, message=message.encode(errors="replace").decode()[:MAX_MESSAGE_LENGTH])

    @classmethod
    def parse(cls, text: str) -> "Outcome | None":
        return _parsed(cls, text)

    def as_recurring(self) -> "Outcome":
        message = f"{self.message[:1200]} It happened twice at the same step, so it is not tried again."
        return self.model_copy(update={"final": True, "message": message})

    @property
    def retry(self) -> Retry:
        return Retry.NEVER if self.final else self.cause.retry

    @property
    def cause(self) -> Reason:
        return Reason(self.reason)

    def encode(self) -> bytes:
        """JSON that the kubelet will not cut: warnings go first, then the message's end, details, and the report."""
        outcome = self.model_copy(deep=True)
        while len(text := outcome.model_dump_json(by_alias=True, exclude_none=True).encode()) > MAX_OUTCOME_BYTES:
            if outcome.report and outcome.report.warnings:
                outcome.report.warnings = None
            elif len(outcome.message) > 200:
                outcome.message = outcome.message[:-100]
            elif outcome.report and outcome.report.plan:  # status has it from an earlier report
                outcome.report.plan = None
            elif outcome.report and outcome.report.progress and outcome.report.progress.metrics:
                outcome.report.progress.metrics = None
            elif outcome.report and outcome.report.evaluation and outcome.report.evaluation.change:
                outcome.report.evaluation.change = None
            else:
                outcome.report = None
        return text


def root_cause(outcomes: list[Outcome]) -> Outcome:
    return min(outcomes, key=lambda outcome: (outcome.cause.precedence, not outcome.final))
