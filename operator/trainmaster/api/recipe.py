"""The spec's `training`, `optimizer`, `evaluation`, `checkpoints` and `output`: how it is trained."""

from typing import Annotated, Literal

from pydantic import Field

from trainmaster.api.base import Rule, Section, at_most_one
from trainmaster.api.locations import HubLocation, OutputLocation
from trainmaster.api.units import Duration, Quantity

Precision = Literal["fp32", "bf16-mixed", "fp16-mixed", "fp8-mixed"]
Recomputation = Literal["none", "selective", "full", "offloaded"]
OptimizerName = Literal["adamw", "adamw8bit", "muon"]
Steps = Annotated[int, Field(ge=1, le=1_000_000_000)]
BatchSize = Annotated[int, Field(ge=1, le=1_048_576)]


class LossScaling(Section):
    initial: float = Field(65536.0, ge=1, le=2.0**40, description="The first scale. It halves at each overflow.")
    growth_interval: Steps = Field(1000, description="Steps without an overflow after which it doubles.")


class Training(Section):
    max_steps: Steps | None = Field(None, description="Optimizer steps to train for. Raise it to train on.")
    epochs: int | None = Field(
        None, ge=1, le=100_000, description="Passes over the training data. Default: 1, unless maxSteps is set."
    )
    global_batch_size: BatchSize = Field(
        32,
        description="Examples per optimizer step, over all ranks. A pair, a chat, or a prompt with its answers is one.",
    )
    micro_batch_size: BatchSize | None = Field(
        None,
        description="Examples per forward pass on one rank; with packing, tokens for this many full-length ones. "
        "It changes memory and speed, never the result. Default: planned.",
    )
    sequence_length: int | None = Field(
        None,
        ge=2,
        le=16_777_216,
        description="Most tokens in an example. Default: enough for the longest row, up to the model's limit; in "
        "pre-training, 2048.",
    )
    precision: Precision | None = Field(
        None, description="Number format. Default: bf16-mixed on GPUs, fp16-mixed on those without bf16, fp32 on CPU."
    )
    loss_scale: LossScaling | None = Field(None, description="Loss scaling, for precision: fp16-mixed.")
    activation_checkpointing: Recomputation | None = Field(
        None,
        description="What to recompute in the backward pass to save memory. offloaded (fsdp2) is full, with each "
        "block's input in host memory and its MLP run in chunks. Default: planned.",
    )
    packing: bool | None = Field(
        None, description="Concatenate examples in place of padding them. Default: on, where the model allows it."
    )
    share_prefixes: bool | None = Field(
        None, description="Compute once the tokens that examples begin with in common. Default: on, where it is exact."
    )
    compile: bool | None = Field(
        None, description="Compile each block; on Megatron, its fused operations. Default: on with GPUs, off on CPU."
    )
    vision: Literal["frozen", "train"] = Field(
        "frozen", description="Whether the vision tower and its projector are tuned too; with lora, by adapters."
    )
    image_cache: Quantity = Field(
        "8Gi", description="Disk on each node for what a frozen tower makes of the images. 0 keeps nothing."
    )
    seed: int = Field(42, ge=0, le=2**32 - 1, description="Seeds the order of examples, dropout and random weights.")

    rules = (
        at_most_one("max_steps", "epochs"),
        Rule(
            "lossScale",
            "it needs precision: fp16-mixed",
            "!has(self.lossScale) || (has(self.precision) && self.precision == 'fp16-mixed')",
            lambda training: not training.loss_scale or training.precision == "fp16-mixed",
        ),
    )


class Optimizer(Section):
    name: OptimizerName = Field(
        "adamw",
        description="The algorithm. adamw8bit keeps its moments in 8 bits. muon updates the blocks' matrices, and "
        "leaves the rest to AdamW. Both need fsdp2.",
    )
    offload: bool | None = Field(
        None,
        description="Keep the optimizer's state in host memory (fsdp2). It changes memory and speed, never the result. "
        "Default: only if the job does not fit otherwise.",
    )
    learning_rate: float | None = Field(
        None,
        gt=0,
        description="Peak learning rate. Default: 5e-6, or 1e-4 on a frozen model; for preference and grpo 1e-6 or "
        "1e-5; for classify 2e-5 or 2e-4; 3e-4 for pre-training from random weights.",
    )
    min_learning_rate: float | None = Field(
        None, ge=0, description="Learning rate at the end of the decay. Default: a tenth of the peak."
    )
    schedule: Literal["cosine", "linear", "constant"] = Field("cosine", description="Shape of the decay.")
    warmup_steps: int | None = Field(None, ge=0, le=1_000_000_000, description="Steps of linear warm-up.")
    warmup_fraction: float | None = Field(
        None, ge=0, le=1, description="Warm-up as a share of decaySteps. Default: 0.05, up to 2,000 steps."
    )
    decay_steps: Steps | None = Field(None, description="The step at which the decay ends. Default: the last.")
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        [0.9, 0.95], min_length=2, max_length=2, description="Adam's two decay rates."
    )
    epsilon: float = Field(1e-8, gt=0, description="Adam's epsilon.")
    weight_decay: float = Field(0.1, ge=0, description="Decoupled weight decay; biases and norms get none.")
    gradient_clip: float = Field(1.0, ge=0, description="Largest global gradient norm; 0 turns clipping off.")

    rules = (
        at_most_one("warmup_steps", "warmup_fraction"),
        Rule(
            "minLearningRate",
            "needs a learningRate that is at least as high",
            "!has(self.minLearningRate) || self.minLearningRate == 0.0"
            " || (has(self.learningRate) && self.minLearningRate <= self.learningRate)",
            lambda optimizer: (optimizer.min_learning_rate or 0) <= (optimizer.learning_rate or 0),
        ),
    )


class Checkpoints(Section):
    enabled: bool = Field(True, description="Whether to save at all. Without checkpoints a restart begins at step 0.")
    every_steps: Steps | None = Field(None, description="Steps between checkpoints.")
    interval: Duration | None = Field(
        None, description="Time between checkpoints. Default: 15m, unless everySteps is set."
    )
    background: bool = Field(True, description="Write while training goes on, from a copy in host memory.")
    keep_last: int = Field(2, ge=1, description="How many of the newest checkpoints to keep.")
    keep_best: int = Field(0, ge=0, description="How many of those with the lowest validation loss to keep besides.")


class Output(Section):
    location: OutputLocation = Field(description="The folder for the model, checkpoints and metrics.")
    export: Literal["last", "best"] = Field(
        "last", description="Which weights make the model: the last step's, or those with the lowest validation loss."
    )
    publish: HubLocation | None = Field(None, description="A hub repository to upload the result to. Needs HF_TOKEN.")
    visibility: Literal["private", "public"] = Field("private", description="Of that repository.")


class Wandb(Section):
    project: str = Field(min_length=1, max_length=128, description="The project.")
    entity: str | None = Field(None, max_length=128, description="The team or user. Default: the API key's.")
    name: str | None = Field(None, max_length=128, description="The run's name. Default: the output folder's.")


class Mlflow(Section):
    uri: str | None = Field(
        None,
        max_length=512,
        pattern=r"^https?://[^@?\s]+$",
        description="The server, without credentials: give those in envFrom. Default: MLFLOW_TRACKING_URI.",
    )
    experiment: str = Field("trainmaster", min_length=1, max_length=256, description="It is created if need be.")
    name: str | None = Field(None, max_length=128, description="The run's name. Default: the output folder's.")


class Tracking(Section):
    mlflow: Mlflow | None = Field(None, description="Log to an MLflow server.")
    wandb: Wandb | None = Field(
        None, description="Log to Weights & Biases. Needs WANDB_API_KEY, or WANDB_MODE=offline."
    )
