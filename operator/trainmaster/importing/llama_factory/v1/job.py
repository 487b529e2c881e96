"""A config of LLaMA-Factory's v1 trainer as a whole. Its command names the task, and only `sft` is imported."""

from trainmaster.importing import recipe
from trainmaster.importing.files import local, location
from trainmaster.importing.keys import GENERATING, KERNELS, LAUNCHING, LOADING, LOGGING, MEMORY, SAVING, Keys, Known
from trainmaster.importing.llama_factory.v1 import data

_KNOWN = Known(
    not_needed={
        KERNELS: "kernel_config flash_attn full_determinism",
        MEMORY: "enable_activation_checkpointing cp_mode mp_replicate_size mp_shard_size",
        LOADING: "init_config batching_workers",
        LOGGING: "logging_steps",
        SAVING: "save_epochs save_ckpt_as_hf",
        LAUNCHING: "dist_timeout",
        GENERATING: "sample_backend max_new_tokens",
        "its fine-tuning does not use it": "eval_dataset pref_* simpo_gamma dpo_label_smoothing ld_alpha",
    },
    no_equal={
        "lr_scheduler_config": "it takes the schedule from a plugin",
        "resume_from_checkpoint": "it resumes from LLaMA-Factory's checkpoint",
    },
)
_OF_A_LAYOUT = Known(
    {MEMORY: "reshard_after_forward offload_params pin_memory ep_* fsdp_* hook_modules"},
    {"dcp_path": "it loads the weights from a sharded checkpoint"},
)
_OF_MUON = Known(
    no_equal={"momentum nesterov ns_steps": "it changes Muon's step"},
    neutral={"momentum": 0.95, "nesterov": True, "ns_steps": 5},
)


def _lora(keys: Keys) -> None:
    peft = keys.section("peft_config")
    if not (peft.values and peft.require("name", str) and peft.choice("name", ("lora",))):
        return
    if len(starts := peft.names("adapter_name_or_path")) > 1:
        peft.refuse("adapter_name_or_path", "only one can be loaded here. Merge the others into the model first.")
    if starts:
        peft.put("adapter_name_or_path", "lora.from", location(peft, "adapter_name_or_path", starts[0]))
        peft.skip("r lora_* target_modules modules_to_save use_*", "the adapter has its own")
        peft.differs("adapter_name_or_path", "there the adapter keeps its dropout. Set lora.dropout to it.")
    else:
        peft.copy("r", "lora.rank", int, 8)
        peft.copy("lora_alpha", "lora.alpha", float, 16)
        peft.copy("lora_dropout", "lora.dropout", float, 0.05)
        if (targets := peft.names("target_modules")) not in ([], ["all"]):
            peft.put("target_modules", "lora.targetModules", targets)
        peft.copy("modules_to_save", "lora.alsoTrain", list)
        recipe.variant(peft, dora="use_dora", rslora="use_rslora")
    peft.settle(Known({GENERATING: "export_* infer_dtype"}))


def _quantization(keys: Keys) -> None:
    quant = keys.section("quant_config")
    method = quant.values and quant.require("name", str) and quant.choice("name", ("bnb", "auto"))
    if bits := quant.choice("quantization_bit", ("4", "8"), "4" if method == "bnb" else None):
        quant.differs("quantization_bit", recipe.FOUR_BITS if bits == "4" else recipe.EIGHT_BITS)
        if not keys.draft.get("lora"):
            keys.refuse("quant_config", "a quantized model is trained only with a peft_config of lora. Add that.")
        elif bits == "4":
            quant.put("quantization_bit", "lora.quantize", "nf4")
    quant.choice("quantization_type", ("nf4",))
    quant.settle(Known({"it changes only how weights are rounded": "double_quantization compute_dtype"}))


def _batch(keys: Keys) -> None:
    total, ranks = keys.get("global_batch_size", int, least=1), keys.get("dp_size", int, least=1)
    per_rank, sharing = (keys.get(key, int, 1, least=1) for key in ("micro_batch_size", "cp_size"))
    recipe.batch(keys, "micro_batch_size", per_rank, sharing, ranks or (1 if total else None))
    keys.copy("global_batch_size", "training.globalBatchSize", int)
    keys.copy("cutoff_len", "training.sequenceLength", int, 2048)
    keys.choice("batching_strategy", ("normal", "padding_free"))  # the others fill a step by tokens
    if not keys.draft.get("training.maxSteps"):
        keys.differs("num_train_epochs", "all rows are trained on. There, an epoch's last, smaller batch is left out.")


def _precision(keys: Keys) -> None:
    """It follows from the backend: only FSDP reads `bf16`, and DeepSpeed has its own file."""
    layout = keys.section("dist_config")
    backends = ("fsdp2", "fsdpturbo", "deepspeed")
    backend = layout.values and layout.require("name", str) and layout.choice("name", backends)
    if backend == "deepspeed":
        settings = recipe.deepspeed(layout, "config_file")
        bf16, fp16 = (settings.get(key) for key in ("bf16", "fp16"))
        stated = [each.get("enabled") if isinstance(each, dict) else None for each in (bf16, fp16)]
        in_16_bits = stated[0] is True or False not in stated
        keys.skip("bf16", "DeepSpeed's file decides")
        if keys.get("max_grad_norm", float, 1) != 1:
            keys.refuse("max_grad_norm", "v1 does not give it to DeepSpeed. Remove it, then set gradientClip.")
    elif backend:
        in_16_bits = keys.get("bf16", bool, True)
    else:  # a whole model is cast to fp32, and one under an adapter stays as it is stored
        in_16_bits = bool(keys.draft.get("lora"))
        keys.skip("bf16", "without dist_config v1 does not use it")
    keys.put("bf16", "training.precision", "bf16-mixed" if in_16_bits else "fp32")
    layout.settle(_OF_A_LAYOUT)


def _optimizer(keys: Keys) -> None:
    draft, muon = keys.draft, keys.section("optim_config")
    keys.copy("learning_rate", "optimizer.learningRate", float, 1e-4)
    draft.put_default("optimizer.schedule", "constant", "lr_scheduler_config")
    draft.put_default("optimizer.warmupSteps", 0, "lr_scheduler_config")
    if keys.get("max_grad_norm", float) == 0:
        keys.refuse("max_grad_norm", "in v1, 0 clips every gradient to nothing. Remove it, or raise it.")
    keys.copy("max_grad_norm", "optimizer.gradientClip", float)
    keys.differs("optim_config", "norms and biases get weight decay there, and none here.")
    if not muon.values:  # torch's own defaults
        draft.put_default("optimizer.betas", [0.9, 0.999], "optim_config")
        draft.put_default("optimizer.weightDecay", 0.01, "optim_config")
    elif muon.require("name", str) and muon.choice("name", ("muon",)):
        if draft.get("lora"):
            muon.refuse("name", "v1's Muon leaves adapters to AdamW, and ours updates them. Remove optim_config.")
        muon.put("name", "optimizer.name", "muon")
        muon.copy("wd", "optimizer.weightDecay", float)
        muon.copy("adamw_betas", "optimizer.betas", object)
        muon.copy("adamw_eps", "optimizer.epsilon", float)
        muon.skip("lr", "learning_rate decides")
        muon.settle(_OF_MUON)


def translate(keys: Keys) -> None:
    recipe.model(keys, "model")
    keys.choice("model_class", ("llm",))
    _lora(keys)
    _quantization(keys)
    recipe.length(keys, "num_train_epochs", 3)
    _batch(keys)
    data.translate(keys)
    _precision(keys)
    _optimizer(keys)
    keys.copy("save_steps", "checkpoints.everySteps", int)
    keys.copy("save_total_limit", "checkpoints.keepLast", int)
    keys.put("output_dir", "output.location", local(keys.get("output_dir", str, "outputs")))
    keys.settle(_KNOWN)
