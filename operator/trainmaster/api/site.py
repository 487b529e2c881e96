"""What a cluster's admin sets for its jobs: the chart's `jobs` and `namespaceJobs`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError

from trainmaster.api.base import Json, Record, Section, describe_errors
from trainmaster.api.documents import InvalidManifest, load_documents
from trainmaster.api.job import TrainingJob
from trainmaster.api.placement import Gpu, Launcher, PodTemplate, PreparationPod
from trainmaster.api.units import Duration, Quantity

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
GPU_RESOURCE = "nvidia.com/gpu"

GpuLabel = Literal["nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "karpenter.k8s.aws/instance-gpu-name"]
GangScheduler = Literal["volcano", "coscheduling"]
Name = Annotated[str, Field(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
Price = Annotated[float, Field(ge=0, le=1e9)]
LabelKey = Annotated[str, Field(pattern=r"^([a-z0-9.-]+/)?[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?$")]


class SiteCard(Section):
    memory: Quantity | None = Field(None, description="Usable memory of one, to plan for.")
    resource: str = Field(GPU_RESOURCE, min_length=1, description="The resource that a pod asks for.")
    node_labels: dict[str, str] = Field({}, description="The labels of the nodes that have it.")


class ClusterDefaults(Section):
    launcher: Launcher | None = Field(None, description="For jobs whose runPolicy.launcher is auto.")
    queue: Name | None = Field(None, description="Kueue's LocalQueue, for jobs that name none.")
    gpu_label: GpuLabel | None = Field(None, description="The node label that names a card.")
    cards: dict[str, SiteCard] = Field({}, description="By resources.gpu.profile, or by a type that it redefines.")
    tolerations: list[Json] = Field([], description="Of every GPU pod.")
    pod_template: PodTemplate = Field(default_factory=PodTemplate, description="Merged in before the job's own.")
    preparation: PreparationPod = Field(default_factory=PreparationPod, description="Defaults for spec.preparation.")
    gang_scheduler: GangScheduler | None = Field(None, description="Starts all of a job's pods, or none.")
    labels: list[LabelKey] = Field([], description="Labels of a TrainingJob that reach its pods and metrics.")
    model_cache: Name | None = Field(None, description="A ReadWriteMany claim in each namespace, for hub models.")
    vllm_image: str = Field("vllm/vllm-openai:v0.36.0", min_length=1, description="For jobs that name none.")
    require_queue: bool = Field(False, description="A job without a queue waits until it names one.")
    max_gpus: int | None = Field(None, ge=0, description="The most GPUs of one job.")
    active_deadline: Duration | None = Field(None, description="For jobs without runPolicy.activeDeadline.")
    prices: dict[str, Price] = Field({}, description="Of one GPU for an hour, by resources.gpu.profile or type.")
    currency: str = Field("USD", min_length=1, max_length=16, description="What the prices are in.")

    def price_of(self, gpu: Gpu | None) -> float | None:
        return self.prices.get(gpu.profile or gpu.type or "") if gpu else None

    def with_defaults(self, job: TrainingJob) -> TrainingJob:
        """None of these is in the pod digest, so a change of them restarts no pod."""
        policy, changes = job.spec.run_policy, dict[str, object]()
        if self.launcher and policy.launcher == "auto":
            changes["launcher"] = self.launcher
        if self.active_deadline and not policy.active_deadline:
            changes["active_deadline"] = self.active_deadline
        if changes:
            spec = job.spec.model_copy(update={"run_policy": policy.model_copy(update=changes)})
            job = job.model_copy(update={"spec": spec})
        if self.queue and not job.metadata.labels.get(QUEUE_LABEL):
            labels = job.metadata.labels | {QUEUE_LABEL: self.queue}
            job = job.model_copy(update={"metadata": job.metadata.model_copy(update={"labels": labels})})
        return job


class Sites(Record):
    """Other keys are ignored, so the chart's values file can be read as it is."""

    jobs: ClusterDefaults = Field(default_factory=ClusterDefaults)
    namespace_jobs: dict[str, ClusterDefaults] = {}

    @classmethod
    def load(cls, file: Path) -> Self:
        try:
            documents = load_documents(file.read_bytes(), str(file))
            return cls.model_validate(documents[0] if documents else {})
        except OSError as error:
            raise InvalidManifest(f"{file}: {error.strerror}") from error
        except ValidationError as error:
            raise InvalidManifest("\n".join(f"{file}: {line}" for line in describe_errors(error))) from error

    def of(self, namespace: str | None) -> ClusterDefaults:
        """Each setting of a namespace replaces the cluster's, but their cards and prices add up."""
        if (own := self.namespace_jobs.get(namespace or "")) is None:
            return self.jobs
        changes = {name: getattr(own, name) for name in own.model_fields_set}
        shared_prices = self.jobs.prices if changes.get("currency", self.jobs.currency) == self.jobs.currency else {}
        sums = {"cards": self.jobs.cards | own.cards, "prices": shared_prices | own.prices}
        return self.jobs.model_copy(update=changes | sums)
