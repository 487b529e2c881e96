"""The spec's `resources`, `parallelism`, `runPolicy` and pod settings: where and how long it runs."""

from typing import Annotated, Literal

from pydantic import Field, PrivateAttr

from trainmaster.api.base import Json, Rule, Section, at_most_one
from trainmaster.api.units import Duration, Quantity

GpuType = Literal[
    "a100-40gb",
    "a100-80gb",
    "h100-sxm",
    "h100-pcie",
    "h100-nvl",
    "h200",
    "b200",
    "gb200",
    "l40s",
    "l4",
    "a10g",
    "t4",
    "rtx-4090",
    "rtx-5090",
    "rtx-a6000",
    "rtx-6000-ada",
    "rtx-pro-6000",
]
Engine = Literal["fsdp2", "megatron"]
Launcher = Literal["pytorchjob", "job", "jobset"]


class Gpu(Section):
    type: GpuType | None = Field(None, description="Run only on nodes with this card. Default: any NVIDIA GPU.")
    profile: str | None = Field(
        None,
        min_length=1,
        max_length=63,
        description="In place of type: a MIG profile such as 3g.40gb, or a card that the cluster's admin has named.",
    )
    per_node: int = Field(1, ge=1, le=72, description="GPUs, and so ranks, in each pod.")
    memory: Quantity | None = Field(None, description="Usable memory of each GPU, to plan for. Default: the type's.")

    rules = (at_most_one("type", "profile"),)


class Resources(Section):
    nodes: int = Field(1, ge=1, le=4096, description="Number of pods.")
    min_nodes: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="Go on with as few as this many pods while the others find no node, with the same batches. "
        "Default: nodes.",
    )
    gpu: Gpu | None = Field(None, description="Left out, the job trains on CPU with one rank per node.")
    cpu: Quantity | None = Field(
        None, description="CPU request of each pod. Default: a core per rank; a quarter for a CPU job of unknown size."
    )
    memory: Quantity | None = Field(
        None,
        description="Memory request and limit of each pod. Default: the planned need as request, and no limit unless "
        "the namespace asks for one.",
    )
    extra: dict[str, Quantity] = Field({}, description="Other resources of each pod, such as rdma/ib.")

    rules = (
        Rule(
            "minNodes",
            "it cannot be more than nodes",
            "!has(self.minNodes) || self.minNodes <= (has(self.nodes) ? self.nodes : 1)",
            lambda resources: (resources.min_nodes or 1) <= resources.nodes,
        ),
    )

    _sets_aside: bool = PrivateAttr(False)
    _set_aside: int | None = PrivateAttr(None)

    def set_aside(self, gpus: int | None) -> None:
        """For a server beside the ranks. None is half of them."""
        self._sets_aside, self._set_aside = True, gpus

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpu.per_node if self.gpu else 0

    @property
    def aside_per_node(self) -> int:
        if not (self._sets_aside and self.gpu):
            return 0
        return self._set_aside // self.nodes if self._set_aside else self.gpu.per_node // 2

    @property
    def ranks_per_node(self) -> int:
        return max(1, self.gpu.per_node - self.aside_per_node) if self.gpu else 1

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


class PreparationPod(Section):
    cpu: Quantity | None = Field(
        None, description="Its CPU request. It tokenizes with a worker for each core. Default: a quarter of a core."
    )
    memory: Quantity | None = Field(
        None,
        description="Its memory request and limit. Default: 1 GiB for each worker as request, and no limit unless the "
        "namespace asks for one.",
    )
    node_selector: dict[str, str] = Field({}, description="Labels that its node must have.")


Degree = Annotated[int, Field(ge=1, le=4096)]


class Parallelism(Section):
    engine: Engine | None = Field(
        None, description="What spreads the model over the ranks. Default: planned, and then kept for the run."
    )
    tensor: Degree | None = Field(None, description="Ranks that share each layer's matrices. Default: planned.")
    pipeline: Degree | None = Field(
        None, description="Stages that the layers are split into (megatron). Default: planned."
    )
    virtual_pipeline: Degree | None = Field(
        None, description="Interleaved chunks of layers in each pipeline stage (megatron). Default: 1."
    )
    context: Degree | None = Field(
        None, description="Ranks that share each sequence. Default: planned on fsdp2, and 1 on megatron."
    )
    expert: Degree | None = Field(
        None, description="Ranks that share out each layer's experts (fsdp2). Default: planned."
    )
    sequence: bool | None = Field(
        None, description="Split norms and dropout over the tensor ranks too (megatron). Default: on with tensor."
    )
    replicate: Degree | None = Field(
        None,
        description="Copies of the sharded model, so that gathers stay in a smaller group (fsdp2). Default: planned.",
    )
    keep_gathered: bool | None = Field(
        None,
        description="Gather the weights and reduce the gradients once a step, not in every micro-batch (fsdp2). "
        "Faster, but each GPU holds a whole copy of both. Default: planned.",
    )


class RunPolicy(Section):
    launcher: Literal["auto", Launcher] = Field(
        "auto",
        description="The kind of child. In a queue, auto is the first of job, jobset and pytorchjob that Kueue "
        "manages. Elsewhere it is a PyTorchJob where the cluster can run one, or else an Indexed Job.",
    )
    prepare: Literal["auto", "always", "never"] = Field(
        "auto",
        description="Check the job and tokenize its data in a pod without GPUs first. auto does so for a GPU job, as "
        "far as no volume would be taken away from the GPUs' nodes.",
    )
    suspend: bool = Field(False, description="Save, stop and release the pods until this is false again.")
    backoff_limit: int = Field(3, ge=0, le=1000, description="Retries after a fault. Preemptions are not counted.")
    active_deadline: Duration | None = Field(
        None, description="Fail once the job's attempts have run this long in all. Time in a queue is not counted."
    )
    start_timeout: Duration = Field("1h", description="Fail if an attempt's pods have not all started in this time.")
    start_error_timeout: Duration = Field(
        "5m",
        description="Fail if the kubelet has been unable to start a pod for this long, as with a wrong image or a "
        "missing Secret. A spec whose pods have run before waits for startTimeout. 0s turns it off.",
    )
    partial_start_timeout: Duration = Field(
        "2m",
        description="Outside a queue, release the pods that have a node and try again, if the others have found none "
        "in this time. 0s turns it off.",
    )
    stall_timeout: Duration = Field(
        "10m",
        description="End ranks that have not finished a micro-batch in this time. Loading, compiling and saving get "
        "six times as long, and never stall while they read or write. 0s turns it off.",
    )
    restarts_in_place: int = Field(
        2,
        ge=0,
        le=1000,
        description="Restarts of crashed or stalled ranks within the same pods, since the last checkpoint. "
        "They do not count against backoffLimit.",
    )
    grace_period: Duration = Field("2m", description="Time that a pod is given to save when it is stopped.")
    ttl_after_finished: Duration | None = Field(
        None, description="Delete the finished pods after this long. The TrainingJob and its output stay."
    )


class EnvVar(Section):
    name: str = Field(min_length=1, max_length=256, description="The variable's name.")
    value: str | None = Field(None, description="Its value.")
    value_from: Json | None = Field(None, description="Where its value comes from, as in a pod.")

    rules = (at_most_one("value", "value_from"),)


class Reference(Section):
    name: str = Field(min_length=1, max_length=253, description="Its name, in the job's namespace.")
    optional: bool | None = Field(None, description="Start even if it does not exist.")


class EnvSource(Section):
    secret_ref: Reference | None = Field(None, description="A Secret whose keys become variables.")
    config_map_ref: Reference | None = Field(None, description="A ConfigMap whose keys become variables.")
    prefix: str | None = Field(None, description="Put before each variable's name.")

    rules = (at_most_one("secret_ref", "config_map_ref"),)


class PodMetadata(Section):
    labels: dict[str, str] = Field({}, description="Labels of each pod.")
    annotations: dict[str, str] = Field({}, description="Annotations of each pod.")


class PodTemplate(Section):
    metadata: PodMetadata = Field(default_factory=PodMetadata, description="Labels and annotations.")
    spec: Json = Field({}, description="A partial pod spec. The trainer's container is named pytorch.")
