"""The text of LLaMA-Factory's templates, by their names."""

from dataclasses import replace

from trainmaster.importing.templates import CHATML, DEEPSEEK, GEMMA, LLAMA3, PHI, QWEN_IMAGE, QWEN_SYSTEM, Format

_QWEN_VL = replace(CHATML, image=QWEN_IMAGE)
FORMATS = {
    "alpaca": Format(
        "{}",
        "### Instruction:\n{}\n\n",
        "### Response:\n",
        "{}{eos}\n\n",
        default_system="Below is an instruction that describes a task. Write a response that appropriately completes "
        "the request.\n\n",
    ),
    "chatml": CHATML,
    "deepseek": Format("{}\n\n", "User: {}\n\n", "Assistant:", "{}{eos}", "{bos}"),
    "deepseek3": DEEPSEEK,
    "default": Format("System: {}{eos}\n", "Human: {}{eos}\n", "Assistant:", "{}{eos}\n"),
    "gemma": GEMMA,
    "gemma3": replace(GEMMA, image="<start_of_image>"),
    "llama2": Format("<<SYS>>\n{}\n<</SYS>>\n\n", "{bos}[INST] {} [/INST]", "", "{}{eos}", system_in_user=True),
    "llama3": LLAMA3,
    "mistral": Format("{}\n\n", "[INST] {}[/INST]", "", " {}{eos}", "{bos}", system_in_user=True),
    "phi": PHI,
    "phi4": Format(
        "<|im_start|>system<|im_sep|>{}<|im_end|>",
        "<|im_start|>user<|im_sep|>{}<|im_end|>",
        "<|im_start|>assistant<|im_sep|>",
        "{}<|im_end|>",
    ),
    "qwen": replace(CHATML, default_system=QWEN_SYSTEM),
    "qwen2_vl": replace(_QWEN_VL, default_system="You are a helpful assistant."),
    "qwen3": replace(CHATML, thinks=True),
    "qwen3_nothink": CHATML,
    "qwen3_vl": replace(_QWEN_VL, thinks=True),
    "qwen3_vl_nothink": _QWEN_VL,
    "qwen3_5": replace(_QWEN_VL, thinks=True),
    "qwen3_5_nothink": _QWEN_VL,
    "vicuna": Format(
        "{}",
        "USER: {}",
        " ASSISTANT:",
        "{}{eos}",
        default_system="A chat between a curious user and an artificial intelligence assistant. The assistant gives "
        "helpful, detailed, and polite answers to the user's questions.",
    ),
    "zephyr": Format(
        "<|system|>\n{}{eos}",
        "<|user|>\n{}{eos}",
        "<|assistant|>\n",
        "{}{eos}",
        default_system="You are Zephyr, a helpful assistant.",
    ),
}
