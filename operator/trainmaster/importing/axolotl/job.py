"""An Axolotl config as a whole: its task, model, batch, schedule and output."""

import math
import re

from trainmaster.importing import recipe
from trainmaster.importing.axolotl import data, lora
from trainmaster.importing.axolotl.known import HARMLESS_PLUGINS, KNOWN, OF_GRPO
from trainmaster.importing.files import find, local, location
from trainmaster.importing.keys import KERNELS, LAUNCHING, Keys, Known

WITHOUT_IMAGES = re.compile(r"(?i)gemma-(3n|4)|Llama-(3\.2.*Vision|4)|InternVL|LFM2|GLM|Voxtral|PaddleOCR|Kimi")


def _grpo(keys: Keys) -> None:
    trl = keys.section("trl")
    names, weights = trl.require("reward_funcs", list) or [], trl.get("reward_weights")
    rewards: list[dict[str, object]] = []
    for name in names:
        module, _, function = name.rpartition(".")
        file = f"{module.replace('.', '/')}.py"
        is_model = "/" in name or not module
        rewards.append(
            {"model": {"source": location(trl, "reward_funcs", name)}}
            if is_model
            else {"function": f"{local(find(keys, file) or file)}:{function}"}
        )
    if isinstance(weights, list) and len(weights) == len(rewards):
        rewards = [reward | {"weight": weight} for reward, weight in zip(rewards, weights, strict=True)]
    elif weights:
        trl.refuse("reward_weights", "it must be a list with a number for each of reward_funcs.")
    keys.draft.put("grpo.rewards", rewards, "trl.reward_funcs")
    trl.copy("num_generations", "grpo.generations", int)
    trl.copy("max_completion_length", "grpo.maxNewTokens", int, 256)
    trl.copy("temperature", "grpo.temperature", float)
    trl.copy("mask_truncated_completions", "grpo.maskTruncated", bool)
    if trl.copy("beta", "grpo.beta", float) is None:
        keys.copy("rl_beta", "grpo.beta", float)
    trl.skip("epsilon", "each answer is trained on once, so nothing is clipped")
    trl.settle(OF_GRPO)


def _preference(keys: Keys, loss: str) -> None:
    if loss == "dpo" and (kinds := keys.names("dpo_loss_type")) not in ([], ["sigmoid"]):
        loss = "ipo"
        if kinds != ["ipo"]:
            keys.refuse("dpo_loss_type", "this loss has no equal here. Choose sigmoid or ipo.")
    keys.put("rl", "preference.loss", loss)
    trl = keys.section("trl")
    if trl.copy("beta", "preference.beta", float) is None:
        keys.copy("rl_beta", "preference.beta", float, 0.1 if loss == "simpo" else None)
    trl.settle(Known())
    if loss == "simpo":
        keys.copy("simpo_gamma", "preference.margin", float)
        keys.copy("cpo_alpha", "preference.sftWeight", float, 1)
    if loss == "kto":
        keys.copy("kto_desirable_weight", "preference.desirableWeight", float, 1)
        keys.copy("kto_undesirable_weight", "preference.undesirableWeight", float, 1)
        keys.differs("rl", recipe.KTO)


def _task(keys: Keys) -> None:
    if keys.has("rl"):
        method = keys.choice("rl", ("dpo", "ipo", "simpo", "kto", "grpo"))
        keys.put("rl", "task", "grpo" if method == "grpo" else "preference")
        if method == "grpo":
            _grpo(keys)
        elif method:
            _preference(keys, method)
        else:
            keys.skip("trl rl_beta", "of the refused task")
    elif keys.get("reward_model", bool):
        keys.put("reward_model", "task", "reward")
        if keys.get("num_labels", int, 1) != 1:
            keys.refuse("num_labels", "a reward model has one output. Set it to 1.")
    elif keys.has("pretraining_dataset"):
        keys.put("pretraining_dataset", "task", "pretrain")


def _model(keys: Keys) -> None:
    source = recipe.model(keys, "base_model")
    recipe.revision(keys, "model_revision" if keys.has("model_revision") else "revision_of_model")
    if keys.get("base_model_config", str) not in (None, keys.values.get("base_model")):
        keys.refuse("base_model_config", "the config is the model's own here. Put what differs in model_config.")
    if (name := keys.get("tokenizer_config", str)) and (
        tokenizer := location(keys, "tokenizer_config", name)
    ) != source:
        keys.put("tokenizer_config", "model.tokenizer", tokenizer)
    keys.copy("model_config" if keys.has("model_config") else "overrides_of_model_config", "model.config", dict)
    if keys.get("resize_token_embeddings_to_32x", bool):
        keys.differs("resize_token_embeddings_to_32x", "the embeddings get no unused rows, which are there for speed.")
    if "Classification" in str(keys.values.get("model_type")) and keys.draft.get("task") != "reward":
        keys.refuse("model_type", "a classifier is imported only with reward_model: true. See task: classify.")
    if keys.get("reinit_weights", bool):
        keys.put("reinit_weights", "model.init", "random")
    if keys.choice("model_quantization_config", ("Mxfp4Config",)):
        if keys.get("model_quantization_config_kwargs", dict) != {"dequantize": True}:
            keys.refuse("model_quantization_config_kwargs", "MXFP4 is always dequantized. Set dequantize: true.")
        keys.skip("model_quantization_config*", "MXFP4 is dequantized as it is read")
    if keys.get("processor_type", str) and WITHOUT_IMAGES.search(source):
        keys.refuse("processor_type", "this family is not trained on images or sound here. For text alone, remove it.")
    others = [name for name in keys.get("plugins", list, []) if name.rpartition(".")[2] not in HARMLESS_PLUGINS]
    keys.skip("plugins", KERNELS)
    if others:
        keys.refuse("plugins", f"a plugin may change the result. Keep only {', '.join(HARMLESS_PLUGINS)}.")


def _batch(keys: Keys) -> None:
    per_rank = keys.get("micro_batch_size", int, 1, least=1) * keys.get("gradient_accumulation_steps", int, 1, least=1)
    if keys.has("batch_size") and keys.has("gradient_accumulation_steps"):
        keys.refuse("batch_size", "Axolotl takes either this or gradient_accumulation_steps. Remove one.")
    shared = ("tensor_parallel_size", "context_parallel_size", "sequence_parallel_degree")
    tensor, *context = (keys.get(key, int, 1, least=1) for key in shared)
    apart = [keys.get(key, int, least=1) for key in ("dp_shard_size", "dp_replicate_size", "expert_parallel_size")]
    ranks = math.prod(filter(None, apart)) if apart[0] else None
    if keys.values.get("use_ray"):
        ranks = keys.get("ray_num_workers", int, 1, least=1)
    per_rank = keys.get("batch_size", int, per_rank, least=1)
    size = recipe.batch(keys, "micro_batch_size", per_rank, tensor * max(context), ranks)
    keys.copy("sequence_len", "training.sequenceLength", int, 512)
    task, packs = keys.draft.get("task"), keys.get("sample_packing", bool)
    if task is None and size > keys.get("micro_batch_size", int, 1):
        keys.differs(
            "gradient_accumulation_steps",
            "each trained token of a step weighs the same. There, each micro-batch does, so short answers weigh more.",
        )
    if task == "grpo":  # their batch counts answers, and their length only the prompt
        prompts, rest = divmod(size, max(1, keys.draft.get("grpo.generations") or 8))
        keys.draft.put("training.globalBatchSize", max(1, prompts), "micro_batch_size")
        if rest:
            keys.refuse("micro_batch_size", "a step's answers must be a multiple of trl.num_generations. Check --gpus.")
        length = keys.draft.get("training.sequenceLength") + keys.draft.get("grpo.maxNewTokens")
        keys.draft.put("training.sequenceLength", length, "sequence_len")
    elif packs and task is None:
        recipe.packed_batch(keys, "sample_packing")
    if keys.get("group_by_length", bool):
        keys.differs("group_by_length", "rows are not padded here, so a step's rows are drawn at random.")


def _precision(keys: Keys) -> None:
    stated = keys.get("bf16", default="auto")
    bf16 = stated == "full" or (stated != "auto" and keys.get("bf16", bool))
    bf16, fp16 = keys.get("bfloat16", bool) or bf16, any([keys.get("fp16", bool), keys.get("float16", bool)])
    if keys.get("fp8", bool):
        keys.put("fp8", "training.precision", "fp8-mixed")
    elif bf16 or fp16:
        keys.draft.put("training.precision", "bf16-mixed" if bf16 else "fp16-mixed", "bf16")
    elif keys.get("float32", bool) or stated != "auto":
        keys.draft.put("training.precision", "fp32", "bf16")
    keys.skip("torch_dtype", "Axolotl replaces it by what bf16 and fp16 say")


def _optimizer(keys: Keys) -> None:
    draft, peak = keys.draft, keys.require("learning_rate", float)
    draft.put("optimizer.learningRate", peak, "learning_rate")
    if recipe.schedule(keys, "lr_scheduler", "cosine"):
        if steps := draft.get("training.maxSteps"):
            draft.put_default("optimizer.warmupSteps", min(int(0.03 * steps), 100), "warmup_steps")
        else:
            draft.put_default("optimizer.warmupFraction", 0.03, "warmup_ratio")
            draft.to_check.append("optimizer.warmupFraction: in a run of over 3,333 steps, set warmupSteps: 100.")
    if draft.get("optimizer.warmupSteps") == 1:  # as Axolotl does
        draft.put("optimizer.warmupSteps", 2, "warmup_steps")
    ratio = keys.get("cosine_min_lr_ratio", float)
    if draft.get("optimizer.schedule") not in (None, "cosine"):
        keys.skip("cosine_*", "the schedule is no cosine")
    elif ratio and peak:
        draft.defaults.remove("optimizer.minLearningRate")
        keys.put("cosine_min_lr_ratio", "optimizer.minLearningRate", float(f"{peak * ratio:.12g}"))
    if keys.get("cosine_constant_lr_ratio", float, 1) != 1 and ratio != 1:
        keys.refuse("cosine_constant_lr_ratio", "the decay ends at a step here. Remove it, then set decaySteps.")
    for key, meant in (("eta_min", "cosine_min_lr_ratio"), ("adam_eps", "adam_epsilon")):  # its examples have them
        if keys.has(key):
            keys.skip(key, "Axolotl does not read it")
            draft.to_check.append(f"{key}: it has no effect in Axolotl, nor here. The key that does is {meant}.")
    recipe.optimizer(keys, "optimizer")
    launcher = keys.section("accelerator_config")
    launcher.settle(Known({LAUNCHING: "gradient_accumulation_kwargs dispatch_batches non_blocking even_batches"}))


def _output(keys: Keys) -> None:
    keys.put("output_dir", "output.location", local(keys.get("output_dir", str, "model-out")))
    if name := keys.get("hub_model_id", str):
        keys.put("hub_model_id", "output.publish", f"hf://{name}")
    if keys.has("wandb_project") and keys.values.get("wandb_mode") not in ("disabled", "offline"):
        for field in ("project", "entity", "name"):
            keys.copy(f"wandb_{field}", f"tracking.wandb.{field}", str)
        keys.draft.to_check.append("tracking.wandb: it needs WANDB_API_KEY, in envFrom.")
    if keys.has("mlflow_experiment_name") or keys.values.get("use_mlflow"):
        keys.draft.put("tracking.mlflow", {}, "use_mlflow")
        keys.copy("mlflow_experiment_name", "tracking.mlflow.experiment", str)
        keys.copy("mlflow_run_name", "tracking.mlflow.name", str)
        if re.fullmatch(r"https?://[^@?#\s]+", keys.get("mlflow_tracking_uri", str, "")):
            keys.copy("mlflow_tracking_uri", "tracking.mlflow.uri", str)
        else:
            keys.skip("mlflow_tracking_uri", "it may hold a secret")
            keys.draft.to_check.append("tracking.mlflow: give the server as MLFLOW_TRACKING_URI, in envFrom.")


def translate(keys: Keys) -> None:
    _task(keys)
    _model(keys)
    lora.translate(keys, has_images=keys.has("processor_type"))
    data.translate(keys)
    recipe.length(keys, "num_epochs", 1)
    _batch(keys)
    _precision(keys)
    _optimizer(keys)
    recipe.intervals(keys, "early_stopping_patience")
    recipe.deepspeed(keys)
    _output(keys)
    keys.settle(KNOWN)
