"""What both tools leave to transformers' Trainer: the batch, the run's length, the optimizer and validation."""

import math
import re

from trainmaster.api.base import Json
from trainmaster.api.documents import InvalidManifest
from trainmaster.importing.files import find, location, read_mapping
from trainmaster.importing.keys import MEMORY, SAVING, Keys

_GPUS_PER_NODE = 8
_IN_32_BITS = ("adamw_torch", "adamw_torch_fused", "adamw_apex_fused", "paged_adamw_32bit")
_IN_FEWER_BITS = ("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit")
QUANTIZED = re.compile(r"(?i)(?<![a-z])(gptq|awq|aqlm|bnb|nf4|nvfp4|gguf|int[48]|w4a16)(?![a-z])")
_DEEPSPEED_RECIPE = ("optimizer", "scheduler", "gradient_clipping", "compression_training", "curriculum_learning")
FOUR_BITS = "NF4 is torchao's here, which rounds otherwise than bitsandbytes, and also holds experts in 4 bits."
EIGHT_BITS = "the frozen weights are not rounded to 8 bits. They stay in 16, which takes more memory."
KTO = "the KL term is estimated over the whole step, not in each micro-batch."


def model(keys: Keys, key: str) -> str:
    name = keys.require(key, str) or "missing"
    source = location(keys, key, name)
    keys.draft.put("model.source", source, key)
    if source.startswith("hf://") and QUANTIZED.search(name.rpartition("/")[2]):
        keys.refuse(key, "by its name the model is stored quantized, and those are not read. Name the original one.")
    keys.skip("trust_remote_code", "no model's own code is run, so preparation refuses one that transformers lacks")
    return source


def revision(keys: Keys, key: str) -> None:
    if keys.draft.get("model.source").startswith("hf://"):
        keys.copy(key, "model.revision", str)
    else:
        keys.skip(key, "the model is in a folder")


def variant(keys: Keys, **flags: str) -> None:
    """`flags`: for each of our variants of LoRA, the key that turns it on."""
    for name, key in flags.items():
        if keys.get(key, bool):
            if keys.draft.get("lora.variant"):
                keys.refuse(key, "DoRA and rsLoRA do not go together here. Turn one off.")
            keys.put(key, "lora.variant", name)


def added_tokens(keys: Keys, key: str, tokens: list[str]) -> None:
    if not tokens:
        return
    draft = keys.draft
    draft.put("model.addTokens", [*(draft.get("model.addTokens") or ()), *tokens], keys.name(key))
    keys.differs(key, "new embeddings start near the mean of the others, from other random values.")
    if draft.get("lora") and len({"embed_tokens", "lm_head"} & set(draft.get("lora.alsoTrain") or ())) < 2:
        keys.refuse(
            key, "new tokens train the embeddings and the head here. List embed_tokens and lm_head as trained whole."
        )


def batch(keys: Keys, key: str, per_rank: int, sharing: int = 1, ranks: int | None = None) -> int:
    """Of a step. `sharing`: the GPUs that see the same rows. `ranks`: those that see different ones, if stated."""
    draft, options = keys.draft, keys.draft.options
    gpus = options.gpus or (ranks or 1) * sharing
    if options.gpus or options.gpu or keys.get("fp8", bool):  # no CPU computes in FP8
        nodes = next(count for count in range(math.ceil(gpus / _GPUS_PER_NODE), gpus + 1) if gpus % count == 0)
        card = {"type": options.gpu} if options.gpu else {}
        resources = ({"nodes": nodes} if nodes > 1 else {}) | {"gpu": card | {"perNode": gpus // nodes}}
        draft.put("resources", resources, "--gpus")
    else:
        draft.to_check.append("resources: without them the job trains on CPU. --gpus N --gpu TYPE sets them.")
    if gpus % sharing:
        keys.refuse(key, f"the config gives each batch to {sharing} GPUs. Make --gpus a multiple of that.")
    if not (options.gpus or ranks):
        draft.to_check.append(
            f"training.globalBatchSize: the config's batch is for each GPU, and {gpus} is assumed. If it ran on "
            "more, import it with --gpus N."
        )
    size = per_rank * max(1, gpus // sharing)
    draft.put("training.globalBatchSize", size, key)
    return size


def packed_batch(keys: Keys, key: str) -> None:
    """Their batch then counts packed sequences, and ours always counts rows."""
    draft, tokens = keys.draft, keys.draft.options.row_tokens
    sequences, length = draft.get("training.globalBatchSize"), draft.get("training.sequenceLength")
    advice = "Import it with --row-tokens N, the mean length of a row, which `trainmaster preview` shows."
    if tokens:
        draft.put("training.globalBatchSize", max(sequences, round(sequences * length / tokens)), key)
        keys.differs(key, f"a step has as many rows as its {sequences} packed sequences hold on average.")
    elif draft.get("training.maxSteps"):
        keys.refuse(key, f"with max_steps, the rows in a pack decide how much of the data is trained on. {advice}")
    else:
        keys.differs(
            key,
            f"a step has {sequences} rows, not {sequences} packed sequences. The same rows are trained on as often, "
            "but in more and smaller steps.",
        )
        draft.to_check.append(f"training.globalBatchSize: it is too small if a pack holds several rows. {advice}")


def length(keys: Keys, epochs_key: str, default_epochs: int) -> None:
    if (steps := keys.get("max_steps", int, -1)) > 0:
        keys.put("max_steps", "training.maxSteps", steps)
        keys.skip(epochs_key, "max_steps decides")
    elif (epochs := keys.get(epochs_key, float, default_epochs)) != int(epochs):
        keys.refuse(epochs_key, "only whole epochs are counted here. Round it, or set max_steps.")
    elif keys.has(epochs_key) or epochs != 1:
        keys.put(epochs_key, "training.epochs", epochs)
    keys.copy("seed", "training.seed", int)


def optimizer(keys: Keys, key: str) -> None:
    name = keys.choice(key, (*_IN_32_BITS, *_IN_FEWER_BITS))
    if name in _IN_FEWER_BITS:
        keys.put(key, "optimizer.name", "adamw8bit")
        if name != "adamw_torch_8bit":
            keys.differs(key, "the moments are held in torchao's 8 bits, so they are rounded otherwise.")
    betas = [keys.get("adam_beta1", float, 0.9), keys.get("adam_beta2", float, 0.999)]
    keys.put("adam_beta1" if keys.has("adam_beta1") else "adam_beta2", "optimizer.betas", betas)
    keys.copy("adam_epsilon", "optimizer.epsilon", float)
    keys.copy("weight_decay", "optimizer.weightDecay", float, 0)
    keys.copy("max_grad_norm", "optimizer.gradientClip", float)


def schedule(keys: Keys, key: str, default: str) -> bool:
    """Returns whether the warm-up is left to the tool's default."""
    name = keys.choice(key, ("cosine", "linear", "constant", "constant_with_warmup"), default) or default
    if keys.has(key) or name != "cosine":
        keys.put(key, "optimizer.schedule", name.partition("_")[0])
    if not name.startswith("constant"):
        keys.draft.put_default("optimizer.minLearningRate", 0, key)
    if name == "constant":
        keys.draft.put_default("optimizer.warmupSteps", 0, key)
        keys.skip("warmup_steps warmup_ratio", "its constant schedule has no warm-up")
    elif steps := keys.get("warmup_steps", float):
        keys.put("warmup_steps", "optimizer.warmupFraction" if steps < 1 else "optimizer.warmupSteps", steps)
        keys.skip("warmup_ratio", "warmup_steps decides")
    elif keys.copy("warmup_ratio", "optimizer.warmupFraction", float) is None:
        if steps is None:
            return True
        keys.put("warmup_steps", "optimizer.warmupSteps", 0)
    return False


def hold_out(keys: Keys, key: str) -> None:
    if (share := keys.get(key, float, 0)) >= 1:
        keys.refuse(key, "a number of rows cannot be held out here. Give it as a share of the rows, such as 0.05.")
    elif share:
        keys.put(key, "data.validationFraction", share)
        keys.differs(key, "the share is the same, but other rows are drawn.")


def intervals(keys: Keys, patience_key: str) -> None:
    """Of validating and saving. They change the model only if the best step is chosen, or the run stops early."""
    draft = keys.draft
    validates = draft.get("data.validation") or draft.get("data.validationFraction")
    for key, path in (("eval_steps", "evaluation.everySteps"), ("save_steps", "checkpoints.everySteps")):
        if keys.get(key, float, 0) >= 1 and (validates or key == "save_steps"):
            keys.copy(key, path, int)
        else:
            keys.skip(key, SAVING)
    if keys.get("save_total_limit", int):
        keys.copy("save_total_limit", "checkpoints.keepLast", int)
    is_timed = draft.get("evaluation.everySteps") or keys.values.get("eval_strategy") == "epoch"
    for key in (patience_key, "load_best_model_at_end"):
        if not (value := keys.get(key, int if key == patience_key else bool)):
            keys.skip(key, "off")
        elif not (validates and is_timed):
            keys.refuse(key, "it depends on the steps that are validated. Hold rows out, and set eval_steps in steps.")
        elif keys.values.get("metric_for_best_model") not in (None, "loss", "eval_loss"):
            keys.refuse("metric_for_best_model", "only the validation loss decides here. Set it to eval_loss.")
        elif key == patience_key:
            keys.put(key, "evaluation.earlyStopping.patienceEvaluations", value)
        else:
            keys.put(key, "output.export", "best")


def deepspeed(keys: Keys, key: str = "deepspeed") -> Json:
    """Its config, which is returned, is about memory, unless it states a recipe of its own."""
    settings = keys.get(key)
    keys.skip(key, MEMORY)
    if isinstance(settings, str):
        if not (file := find(keys, settings)):
            keys.draft.to_check.append(
                f"{keys.name(key)}: its file is not at hand. It is taken to set no optimizer, schedule or clipping of "
                "its own."
            )
            return {}
        try:
            settings = read_mapping(file)
        except InvalidManifest as problem:
            keys.refuse(key, f"{problem}. Mend the file, or remove the key.")
    settings = settings if isinstance(settings, dict) else {}
    if own := [part for part in _DEEPSPEED_RECIPE if _is_stated(settings.get(part))]:
        keys.refuse(key, f"it sets its own {', '.join(own)}. Move that into the config, and remove this key.")
    return settings


def _is_stated(value: object) -> bool:
    """`auto` takes a value from the config, and DeepSpeed's AdamW is the usual one."""
    if isinstance(value, dict):
        return any(map(_is_stated, value.values()))
    return value not in (None, "auto", "AdamW")
