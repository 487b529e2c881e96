"""The sizes of a model, read from its config without transformers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.planning.architectures import ARCHITECTURES, UNKNOWN, Architecture

_MOST_LAYERS = 4096
_LARGEST_SIZE = 2**21
_SIZE_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")
_GPT2_KEYS = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
}
# Settings that Megatron's layers, as they are built here, would silently ignore.
MEGATRON_NEEDS = {
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
MEGATRON_ROPES = ("default", "llama3", "linear")


class Matrices(NamedTuple):
    """Sums over all that have one name."""

    inputs: float
    outputs: float
    size: float


@dataclass(frozen=True)
class Shape:
    kind: str  # the config's model_type
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    vocabulary: int
    config: Json = field(compare=False, repr=False)  # the rest, which differs between releases of one model

    @classmethod
    def of(cls, *configs: Json) -> "Shape | None":
        """Later configs override earlier ones. None if the sizes are not all there."""
        config = {_GPT2_KEYS.get(key, key): value for config in configs for key, value in config.items()}
        hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
        sizes: list = [
            config.get("num_hidden_layers"),
            hidden,
            config.get("intermediate_size") or (isinstance(hidden, int) and 4 * hidden),
            heads,
            config.get("num_key_value_heads") or heads,
            config.get("vocab_size"),
        ]
        if not isinstance(config.get("model_type"), str) or not all(map(_is_size, sizes)) or sizes[0] > _MOST_LAYERS:
            return None
        layers, hidden, ffn, heads, kv_heads, vocabulary = sizes
        return cls(config["model_type"], layers, hidden, ffn, heads, kv_heads, vocabulary, config)

    def _size(self, key: str, default: int) -> int:
        return value if type(value := self.config.get(key)) is int and 0 < value <= 2**24 else default

    @cached_property
    def architecture(self) -> Architecture:
        return ARCHITECTURES.get(self.kind, UNKNOWN)

    @property
    def understood(self) -> bool:
        return self.architecture.is_understood

    @property
    def gated(self) -> bool:
        return self.architecture.is_gated

    @cached_property
    def positions(self) -> int:
        """0 if the config does not say."""
        return self._size("max_position_embeddings", 0)

    @cached_property
    def query_width(self) -> int:
        return self.heads * self._size("head_dim", max(1, self.hidden // self.heads))

    @cached_property
    def key_width(self) -> int:
        return self.query_width // self.heads * self.kv_heads

    @cached_property
    def tied(self) -> bool:
        return bool(self.config.get("tie_word_embeddings", not self.gated))

    @cached_property
    def has_dropout(self) -> bool:
        return not self.gated and bool(self.config.get("resid_pdrop", self.config.get("hidden_dropout_prob", True)))

    @cached_property
    def linears(self) -> dict[str, tuple[int, int]]:
        """A block's matrices, each with its numbers of inputs and outputs."""
        hidden, ffn, queries, keys = self.hidden, self.ffn, self.query_width, self.key_width
        if not self.gated:  # BERT's have other names, but the same sizes
            attention = {"attn.c_attn": (hidden, 3 * hidden), "attn.c_proj": (hidden, hidden)}
            return attention | {"mlp.c_fc": (hidden, ffn), "mlp.c_proj": (ffn, hidden)}
        return {
            "self_attn.q_proj": (hidden, queries),
            "self_attn.k_proj": (hidden, keys),
            "self_attn.v_proj": (hidden, keys),
            "self_attn.o_proj": (queries, hidden),
            "mlp.gate_proj": (hidden, ffn),
            "mlp.up_proj": (hidden, ffn),
            "mlp.down_proj": (ffn, hidden),
        }

    @cached_property
    def block_matrices(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.linears.values())

    @property
    def experts(self) -> int:
        """In a layer. 0 if it has none, or if the config does not say."""
        return 0 if self.understood else max(self._size(key, 0) for key in _EXPERT_KEYS)

    @property
    def packs(self) -> bool:
        """Whether our own attention can stand in for the model's, as far as that is known without its weights."""
        return True

    @property
    def expert_matrices(self) -> dict[str, Matrices]:
        return {}

    @cached_property
    def matrices(self) -> dict[str, Matrices]:
        """Those of an average block, without its experts."""
        return {name: Matrices(inputs, outputs, inputs * outputs) for name, (inputs, outputs) in self.linears.items()}

    @property
    def active_matrices(self) -> float:
        """The weights of a block that one token is multiplied by."""
        return self.block_matrices

    @property
    def largest_block(self) -> int:
        return self.block_matrices + self.block_vectors

    @property
    def towers(self) -> int:
        """Parameters for images and sound, which are held and never run."""
        return 0

    @cached_property
    def block_vectors(self) -> int:
        """Norms and biases."""
        if not self.gated:
            return 9 * self.hidden + self.ffn
        projections = self.query_width + 2 * self.key_width
        biases = projections * self.architecture.has_qkv_bias
        biases += (projections + self.hidden) * bool(self.config.get("attention_bias"))
        biases += (2 * self.ffn + self.hidden) * bool(self.config.get("mlp_bias"))
        return 2 * self.hidden + biases + 2 * self.query_width // self.heads * self.architecture.has_qk_norm

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @cached_property
    def outside_blocks(self) -> int:
        hidden, tables = self.hidden, self.embedding * (1 if self.tied else 2)
        if self.gated:
            return tables + hidden
        tables += (self.positions + 2) * hidden
        if not self.architecture.is_encoder:
            return tables
        masked_head = (self._size("type_vocab_size", 2) + hidden + 3) * hidden + self.vocabulary
        return tables + masked_head + ((hidden + 3) * hidden + 2 if self.architecture.has_sentence_head else 0)

    @property
    def parameters(self) -> int:
        return self.layers * (self.block_matrices + self.block_vectors) + self.outside_blocks + self.towers

    @cached_property
    def suits_megatron(self) -> bool:
        rope = self.config.get("rope_parameters") or self.config.get("rope_scaling")
        plain_rope = not isinstance(rope, dict) or rope.get("rope_type", "default") in MEGATRON_ROPES
        return plain_rope and all(self.config.get(key, value) == value for key, value in MEGATRON_NEEDS.items())


def _is_size(value: object) -> bool:
    return type(value) is int and 0 < value <= _LARGEST_SIZE


def check_limits(config: Json, field: str = "config.") -> None:
    """They lie far above any model that has been trained."""
    if isinstance(nested := config.get("text_config"), dict):
        check_limits({key: value for key, value in nested.items() if key != "text_config"}, f"{field}text_config.")
    limits = {"num_hidden_layers": _MOST_LAYERS} | dict.fromkeys(_SIZE_KEYS, _LARGEST_SIZE)
    for key, value in config.items():
        if key == "model_type" and len(str(value)) > 256:
            raise Failure(Reason.INVALID_SPEC, f"spec.model.{field}{key}: longer than 256 characters. Shorten it.")
        if isinstance(value, int | float) and value > (limit := limits.get(_GPT2_KEYS.get(key, key), value)):
            raise Failure(Reason.INVALID_SPEC, f"spec.model.{field}{key}: the limit is {limit:,}. Lower it.")
