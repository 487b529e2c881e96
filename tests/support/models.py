"""Tiny models of real architectures, with a tokenizer trained on the spot."""

import itertools
import shutil

import tokenizers
import torch
import transformers

from tests.support.jobs import read_rows, write_rows
from tests.support.paths import QUICKSTART

VOCABULARY = 401  # odd, so that no number of ranks divides it
_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_LLAMA_LIKE = _COMMON | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_LLAMA_LIKE, tie_word_embeddings=True),
    "qwen2": lambda: transformers.Qwen2Config(**_LLAMA_LIKE),
    "gpt2": lambda: transformers.GPT2Config(
        **_COMMON,
        n_embd=32,
        n_layer=4,
        n_head=4,
        n_positions=512,
        initializer_range=0.1,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
    ),
    "mistral": lambda: transformers.MistralConfig(**_LLAMA_LIKE, sliding_window=9),
    "mixtral": lambda: transformers.MixtralConfig(**_LLAMA_LIKE, num_local_experts=4),
    "gemma2": lambda: transformers.Gemma2Config(**_LLAMA_LIKE, head_dim=8, final_logit_softcapping=2.0),
    "granite": lambda: transformers.GraniteConfig(**_LLAMA_LIKE, logits_scaling=4.0),
    "bloom": lambda: transformers.BloomConfig(**_COMMON, hidden_size=32, n_layer=2, n_head=4),
}


def tiny_tokenizer():
    """Byte-level like GPT-2's, and like it with one token for BOS, EOS and padding."""
    backend = tokenizers.ByteLevelBPETokenizer()
    text = [(QUICKSTART / "train.jsonl").read_text()]
    backend.train_from_iterator(text, vocab_size=VOCABULARY, special_tokens=["<|endoftext|>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, eos_token="<|endoftext|>", pad_token="<|endoftext|>"
    )


def tiny_bert(kind):
    sizes = {key: value for key, value in _LLAMA_LIKE.items() if key != "num_key_value_heads" and "token_id" not in key}
    config = transformers.AutoConfig.for_model(kind, **sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    auto = transformers.AutoModelForPreTraining if kind == "bert" else transformers.AutoModelForMaskedLM
    return auto.from_config(config)


def word_pieces(text, size):
    backend = tokenizers.BertWordPieceTokenizer()
    backend.train_from_iterator([text], vocab_size=size, show_progress=False)
    return transformers.BertTokenizer(vocab=backend.get_vocab())


def roughened(model):
    """Fresh norms and biases are all ones and zeros, which would hide a mix-up between them."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def build_data_folder(folder):
    transformers.logging.disable_progress_bar()
    tokenizer = tiny_tokenizer()
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        roughened(transformers.AutoModelForCausalLM.from_config(config())).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    text = "\n".join(f"{row['context']} {row['question']}" for row in read_rows(QUICKSTART / "train.jsonl"))
    (folder / "text.txt").write_text(text)
    rows = read_rows(QUICKSTART / "train.jsonl")
    write_rows(folder / "labelled.jsonl", [row | {"label": row["answers"]["text"][0]} for row in rows[:6]])
    write_rows(folder / "six.jsonl", rows[:6])
    for name in ("bert", "megatron-bert"):
        roughened(tiny_bert(name)).save_pretrained(folder / name)
        word_pieces(text, 200).save_pretrained(folder / name)
    roberta = {key: value for key, value in _LLAMA_LIKE.items() if key != "num_key_value_heads"} | {"pad_token_id": 1}
    without_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.RobertaConfig(**roberta, **without_dropout)
    roughened(transformers.RobertaForMaskedLM(config)).save_pretrained(folder / "roberta")
    # It gives no position to the id that its config calls padding, so the tokenizer must agree on which that is.
    pieces = word_pieces(text, 200).get_vocab() | {"[UNK]": 0, "[PAD]": 1}
    transformers.BertTokenizer(vocab=pieces).save_pretrained(folder / "roberta")
    answers = [f" {row['answers']['text'][0]}" for row in rows]
    pairs = zip(rows[:6], answers, reversed(answers), strict=False)
    write_rows(
        folder / "pairs.jsonl",
        [
            {"prompt": row["context"] + row["question"], "chosen": right, "rejected": f"{wrong} or so"}
            for row, right, wrong in pairs
        ],
    )
    rated = zip(rows[:6], answers, (True, False, False, True, False, False), strict=False)
    write_rows(
        folder / "rated.jsonl",
        [{"prompt": row["question"], "completion": said, "label": label} for row, said, label in rated],
    )
    write_rows(
        folder / "triplets.jsonl",
        [
            {
                "anchor": row["question"],
                "positive": row["context"][number:90],
                "negative": "or " * number + said,
            }
            for number, (row, said) in enumerate(zip(rows[:6], answers, strict=False))
        ],
    )
    topics = [
        {"text": row["context"], "textPair": row["question"] * (number % 2), "label": ("b", "a", "c")[number % 3]}
        for number, row in enumerate(rows[:6])
    ]
    write_rows(folder / "topics.jsonl", topics)
    turns = [
        [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": answer.strip()}]
        for row, answer in zip(rows, answers, strict=True)
    ]
    write_rows(folder / "chats.jsonl", [{"messages": first + second} for first, second in itertools.pairwise(turns)])
    for name in ("train.jsonl", "validation.jsonl"):
        shutil.copy(QUICKSTART / name, folder)
    for path in (folder, *folder.rglob("*")):  # pods read it as another user
        path.chmod(0o755)
    return folder


def download(repository):
    from huggingface_hub import snapshot_download

    return snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
