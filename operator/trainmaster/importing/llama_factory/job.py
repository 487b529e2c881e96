"""A LLaMA-Factory config as a whole: its stage, model, adapter, batch, schedule and output."""

import math

from trainmaster.importing import recipe
from trainmaster.importing.files import local, location
from trainmaster.importing.keys import MEMORY, Keys, Known
from trainmaster.importing.llama_factory import data
from trainmaster.importing.llama_factory.known import KNOWN
from trainmaster.importing.llama_factory.v1 import job as v1

_TASKS = {"sft": None, "pt": "pretrain", "dpo": "preference", "kto": "preference", "rm": "reward"}
_LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "simpo": "simpo"}
_OF_PREFERENCES = "pref_beta pref_ftx pref_loss simpo_gamma kto_*_weight ref_model ref_model_adapters"
_OF_LORA = "lora_rank lora_alpha lora_target additional_target use_dora use_rslora"


def _one_location(keys: Keys, key: str, path: str) -> bool:
    if len(names := keys.names(key)) > 1:
        keys.refuse(key, "only one can be loaded here. Merge the others into the model first.")
    if names:
        keys.put(key, path, location(keys, key, names[0]))
    return bool(names)


def _preference(keys: Keys, stage: str) -> None:
    loss = "kto" if stage == "kto" else _LOSSES.get(keys.choice("pref_loss", _LOSSES, "sigmoid"), "dpo")
    keys.draft.put("preference.loss", loss, "pref_loss")
    keys.copy("pref_beta", "preference.beta", float, 0.1 if loss == "simpo" else None)
    if keys.get("pref_ftx", float):
        keys.refuse("pref_ftx", "preference.sftWeight averages over tokens, not answers. Remove it, then set that.")
    if loss == "kto":
        keys.copy("kto_chosen_weight", "preference.desirableWeight", float, 1)
        keys.copy("kto_rejected_weight", "preference.undesirableWeight", float, 1)
        keys.differs("stage", recipe.KTO)
    if loss == "simpo":
        keys.copy("simpo_gamma", "preference.margin", float)
    elif _one_location(keys, "ref_model", "preference.reference.source"):
        _one_location(keys, "ref_model_adapters", "preference.reference.adapter")
    elif keys.has("adapter_name_or_path"):  # their reference is the model without it, and ours the model with it
        keys.draft.put_default("preference.reference.source", keys.draft.get("model.source"), "ref_model")


def _stage(keys: Keys) -> str:
    stage = keys.choice("stage", _TASKS, "sft") or "sft"
    if not keys.get("do_train", bool, True) or not (keys.has("do_train") or keys.has("dataset")):
        keys.refuse("do_train", "this config trains nothing. Import the one that trains.")
    joins_texts = stage != "pt" or keys.get("packing", bool, True)
    if _TASKS[stage] and joins_texts:
        keys.put("stage", "task", _TASKS[stage])
    if stage in ("dpo", "kto"):
        _preference(keys, stage)
    keys.skip_unread(_OF_PREFERENCES, "this stage or loss does not use it")
    return stage


def _model(keys: Keys) -> None:
    recipe.revision(keys, "model_revision")
    if keys.get("train_from_scratch", bool):
        keys.put("train_from_scratch", "model.init", "random")
    if weight := keys.get("moe_aux_loss_coef", float):
        keys.put("moe_aux_loss_coef", "model.config", {"output_router_logits": True, "router_aux_loss_coef": weight})
        keys.differs("moe_aux_loss_coef", "the balancing loss is that of each row alone, not of a micro-batch.")
    offloading = keys.section("kt_config")
    offloading.choice("kt_expert_weight_format", ("bf16",))
    offloading.settle(Known({MEMORY: "kt_*"}))


def _lora(keys: Keys, stage: str) -> None:
    if _one_location(keys, "adapter_name_or_path", "lora.from"):
        keys.skip(_OF_LORA, "the adapter has its own")
    else:
        keys.copy("lora_rank", "lora.rank", int, 8)
        keys.copy("lora_alpha", "lora.alpha", float)
        if (targets := keys.names("lora_target")) not in ([], ["all"]):
            keys.put("lora_target", "lora.targetModules", targets)
        if whole := keys.names("additional_target"):
            keys.put("additional_target", "lora.alsoTrain", whole)
        recipe.variant(keys, dora="use_dora", rslora="use_rslora")
    if stage in ("dpo", "kto"):
        keys.skip("lora_dropout", "neither tool has dropout in this task")
    elif stage != "rm":
        keys.copy("lora_dropout", "lora.dropout", float)
    elif keys.get("lora_dropout", float):
        keys.refuse("lora_dropout", "a reward model is trained without dropout here. Set it to 0.")


def _quantization(keys: Keys) -> None:
    if not keys.has("quantization_bit") or keys.values["quantization_bit"] == "none":
        keys.skip("quantization_* double_quantization", "nothing is quantized")
        return
    bits = keys.choice("quantization_bit", ("4", "8"))
    keys.choice("quantization_method", ("bnb", "bitsandbytes"))
    keys.choice("quantization_type", ("nf4",))
    keys.skip("double_quantization", "it changes only how weights are rounded")
    keys.differs("quantization_bit", recipe.FOUR_BITS if bits == "4" else recipe.EIGHT_BITS)
    if not keys.draft.get("lora"):
        keys.refuse("quantization_bit", "a quantized model is trained only with finetuning_type: lora. Set that.")
    elif bits == "4":
        keys.put("quantization_bit", "lora.quantize", "nf4")


def _towers(keys: Keys, has_images: bool) -> None:
    if not has_images:
        keys.skip("freeze_vision_tower freeze_multi_modal_projector", "no rows have images")
        return
    tower, projector = (keys.get(f"freeze_{part}", bool, True) for part in ("vision_tower", "multi_modal_projector"))
    if tower != projector:
        keys.refuse("freeze_vision_tower", "set it as freeze_multi_modal_projector: both are trained here, or neither.")
    elif not tower and keys.draft.get("lora"):
        keys.refuse("freeze_vision_tower", "LoRA would also adapt the projector here. Freeze both, or train in full.")
    elif not tower:
        keys.put("freeze_vision_tower", "training.vision", "train")


def _batch(keys: Keys, stage: str) -> None:
    key = "per_device_train_batch_size"
    per_rank = keys.get(key, int, 8, least=1) * keys.get("gradient_accumulation_steps", int, 1, least=1)
    shared = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    sharing = math.prod(keys.get(each, int, 1, least=1) for each in shared)
    recipe.batch(keys, key, per_rank, sharing, keys.get("ray_num_workers", int, least=1))
    keys.copy("cutoff_len", "training.sequenceLength", int, 2048)
    packs, keeps_apart = keys.get("packing", bool), keys.get("neat_packing", bool)
    if stage == "sft" and keeps_apart:
        recipe.packed_batch(keys, "neat_packing")
    elif stage == "sft" and packs:
        keys.refuse("packing", "it lets a row see those before it, which none does here. Set neat_packing: true.")
    bf16, fp16 = any([keys.get("bf16", bool), keys.get("pure_bf16", bool)]), keys.get("fp16", bool)
    precision = "fp8-mixed" if keys.get("fp8", bool) else "bf16-mixed" if bf16 else "fp16-mixed" if fp16 else "fp32"
    (keys.draft.put_default if precision == "fp32" else keys.draft.put)("training.precision", precision, "bf16")
    if keys.get("pure_bf16", bool):
        keys.differs("pure_bf16", "master weights and moments stay in fp32, so they are rounded less.")


def _output(keys: Keys) -> None:
    keys.put("output_dir", "output.location", local(keys.get("output_dir", str, "trainer_output")))
    if keys.get("push_to_hub", bool):
        keys.put("push_to_hub", "output.publish", f"hf://{keys.require('hub_model_id', str)}")
        if keys.get("hub_private_repo", bool) is False:
            keys.put("hub_private_repo", "output.visibility", "public")
        elif not keys.has("hub_private_repo"):
            keys.differs("push_to_hub", "the repository is private unless you set output.visibility.")
    keys.skip_unread("hub_model_id hub_private_repo", "nothing is uploaded")
    if any(name in str(keys.values.get("report_to")) for name in ("wandb", "mlflow")):
        keys.draft.to_check.append("tracking: the config names no project or server for report_to. Set them here.")


def translate(keys: Keys) -> None:
    if keys.has("train_dataset"):
        v1.translate(keys)
        return
    recipe.model(keys, "model_name_or_path")
    stage = _stage(keys)
    _model(keys)
    if keys.choice("finetuning_type", ("lora", "full"), "lora") == "lora":
        _lora(keys, stage)
    else:
        keys.skip(f"{_OF_LORA} lora_dropout", "there is no adapter")
        if keys.has("adapter_name_or_path"):
            keys.refuse(
                "adapter_name_or_path", "an adapter needs finetuning_type: lora. Merge it into the model first."
            )
    _quantization(keys)
    for key in ("add_tokens", "add_special_tokens"):
        recipe.added_tokens(keys, key, keys.names(key))
    keys.skip("resize_vocab", "the embeddings grow as new tokens need")
    _towers(keys, data.translate(keys, stage))
    recipe.length(keys, "num_train_epochs", 3)
    _batch(keys, stage)
    keys.copy("learning_rate", "optimizer.learningRate", float, 5e-5)
    if recipe.schedule(keys, "lr_scheduler_type", "linear"):
        keys.draft.put_default("optimizer.warmupSteps", 0, "warmup_steps")
    recipe.optimizer(keys, "optim")
    if keys.get("use_muon", bool):
        keys.put("use_muon", "optimizer.name", "muon")
    recipe.intervals(keys, "early_stopping_steps")
    recipe.deepspeed(keys)
    _output(keys)
    keys.settle(KNOWN)
