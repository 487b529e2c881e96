"""Draws each answer's next token. The draw follows from the answer's seed and the token's place alone."""

import math

import torch
import torch.nn.functional as F

# SplitMix64's constants, as signed numbers.
_STEP, _FIRST, _SECOND = (value - (1 << 64) for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _shifted(values: torch.Tensor, bits: int) -> torch.Tensor:
    """torch shifts the sign in."""
    return (values >> bits) & ((1 << (64 - bits)) - 1)


def _gumbel_noise(seeds: torch.Tensor, place: torch.Tensor, count: int) -> torch.Tensor:
    """A hash, so it has no state that a batch or a CUDA graph could change."""
    values = seeds[:, None] + (place * count + torch.arange(count, device=seeds.device)) * _STEP
    values = (values ^ _shifted(values, 30)) * _FIRST
    values = (values ^ _shifted(values, 27)) * _SECOND
    uniform = (_shifted(values ^ _shifted(values, 31), 12).double() + 0.5) * 2.0**-52
    return -(-uniform.log()).log()


def choose(
    logits: torch.Tensor, temperature: float, seeds: torch.Tensor, place: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The tokens, their log-probabilities, and the entropies. Temperature 0 is greedy, and gives no entropy.

    The largest of the logits plus Gumbel noise is a fair draw, and rounding almost never changes it. A block of the
    vocabulary is drawn first and then a token in it, which needs a few hundred random numbers and not one a token.
    """
    count, vocabulary = logits.shape
    log_probs = (logits.float() / temperature if temperature not in (0, 1) else logits.float()).log_softmax(dim=1)
    if not temperature:
        tokens = logits.argmax(dim=1, keepdim=True)
        return tokens[:, 0], (chosen := log_probs.gather(1, tokens)[:, 0]), torch.zeros_like(chosen)
    probs, side = log_probs.exp(), math.isqrt(vocabulary - 1) + 1
    blocks, noise = (
        F.pad(probs, (0, side * side - vocabulary)).view(count, side, side),
        _gumbel_noise(seeds, place, 2 * side),
    )
    block = (blocks.sum(dim=2).log() + noise[:, :side]).argmax(dim=1)
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, side))[:, 0]
    tokens = (block * side + (inside.log() + noise[:, side:]).argmax(dim=1)).clamp(max=vocabulary - 1)
    return tokens, log_probs.gather(1, tokens[:, None])[:, 0], -probs.mul_(log_probs).nansum(dim=1)
