"""Loads a tokenizer from a local folder."""

from typing import Any

import transformers
from tokenizers import AddedToken

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.models.files import ModelFiles


def load_tokenizer(files: ModelFiles) -> Any:
    folder = files.fetch_description()
    names = {file.name for file in folder.iterdir()}
    loader = transformers.AutoTokenizer
    if not names & {"config.json", "tokenizer_config.json", "tokenizer.json"}:
        # Bare vocabularies, as Megatron's recipes name them.
        loader = transformers.BertTokenizer if "vocab.txt" in names else transformers.GPT2Tokenizer
    missing = f"{files.field}: {files.location} holds no usable tokenizer. Name one in model.tokenizer."
    try:
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise Failure(Reason.MODEL_NOT_FOUND, f"{missing} ({str(error).splitlines()[0]})") from error
    # Without its files, transformers builds a tokenizer that has no vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise Failure(Reason.MODEL_NOT_FOUND, missing)
    return tokenizer


def add_tokens(tokenizer: Any, config: Any, texts: list[str]) -> tuple[int, ...]:
    """Makes room in the config, and returns the new ids. Those that the chat template writes are control tokens."""
    before, template = len(tokenizer), str(tokenizer.chat_template or "")
    for text in texts:
        if not text.strip():
            raise Failure(Reason.INVALID_SPEC, "spec.model.addTokens: one of them is only white space. Leave it out.")
    tokenizer.add_tokens([AddedToken(text, special=text in template, normalized=False) for text in texts])
    text_config = config.get_text_config()
    for key in ("vocab_size", "vocab_size_per_layer_input"):
        if size := getattr(text_config, key, None):
            setattr(text_config, key, max(size, len(tokenizer)))
    return tuple(range(before, len(tokenizer)))
