"""Writes answers with a whole Hugging Face model: on our own cache if a trial shows that to be exact."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from trainmaster.api.base import Json
from trainmaster_trainer.engines.fsdp2.probe import OF_A_MODEL, with_small_windows
from trainmaster_trainer.engines.images import ImageInputs
from trainmaster_trainer.models.packing import obstacle_to_packing
from trainmaster_trainer.runtime import liveness
from trainmaster_trainer.sampling.base import Answer, GiveUp, Request
from trainmaster_trainer.sampling.cache import CACHED_ATTENTION
from trainmaster_trainer.sampling.decoding import Decoding
from trainmaster_trainer.sampling.plain import plain_answers

# A GPU is asked which answers have ended this seldom, and a new graph must be worth its capture.
_TOKENS_BETWEEN_LOOKS, _WORTH_A_GRAPH = 16, 0.25
_GROWTH_ON_GPU, _GROWTH_ON_CPU = 256, 16  # of the cache, in tokens
_ANY_LENGTH, _FEW_ROWS = 1 << 30, 128


class Sampler:
    def __init__(
        self,
        module: Any,
        stops: list[int],
        settings: Json | None = None,
        in_step: bool = False,
        images: ImageInputs | None = None,
    ) -> None:
        """`settings`: such as a repetition penalty. `in_step`: the model is sharded, so all ranks call together."""
        self._module, self._stops, self._settings, self._in_step = module, stops, settings or {}, in_step
        self._images = images
        self._on_gpu = module.get_input_embeddings().weight.is_cuda
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream = torch.cuda.Stream() if self._on_gpu else None
        self.uses_graphs = False
        if in_step or settings:
            self.why_plain: str | None = "it is sharded" if in_step else "its generation settings change its logits"
        else:
            self.why_plain = obstacle_to_packing(module, _ANY_LENGTH) or self._try_our_cache()

    @contextlib.contextmanager
    def _on_our_cache(self) -> Iterator[None]:
        config = self._module.config
        before, config._attn_implementation = config._attn_implementation, CACHED_ATTENTION
        layers = [
            each for each in self._module.modules() if type(each) is torch.nn.Linear and "forward" not in vars(each)
        ]
        for layer in () if self._on_gpu else layers:
            layer.forward = partial(_for_few_rows, layer)  # type: ignore[method-assign]
        try:
            yield
        finally:
            config._attn_implementation = before
            for layer in layers:
                vars(layer).pop("forward", None)

    @torch.no_grad()
    def _try_our_cache(self) -> str | None:
        module, table = self._module, self._module.get_input_embeddings().weight
        first, second = np.random.default_rng(0).integers(len(table), size=(2, 6)).tolist()
        requests = [Request(first, 3, (1, 2)), Request(first[:2] + second[:2], 3, (3, 4))]
        try:
            with with_small_windows(module, _ANY_LENGTH):
                with self._on_our_cache():
                    decoding = Decoding(module, requests, 1.0, [])
                    decoding.cache.grow(2)
                    decoding.step()
                    self.uses_graphs = self._on_gpu and _never_waits(decoding.step)
                    if not self.uses_graphs:
                        decoding.step()
                answer = decoding.answers()[1][1]
                tokens = torch.tensor([requests[1].prompt + answer.tokens], device=table.device)
                logits = module(input_ids=tokens[:, :-1], use_cache=False).logits[0, -3:].float()
        except (*OF_A_MODEL, RuntimeError) as error:
            if "CUDA" in str(error):
                raise
            return f"it cannot run on our cache ({type(error).__name__})"
        expected = logits.log_softmax(dim=1).gather(1, tokens[0, -3:, None])[:, 0].cpu().numpy()
        rounding = 1e-4 if table.dtype == torch.float32 else 0.1
        is_close = np.linalg.norm(answer.log_probs - expected) <= rounding * np.linalg.norm(expected)
        return None if is_close else "it gives other probabilities on our cache"

    @torch.no_grad()
    def answers(self, requests: Sequence[Request], temperature: float, give_up: GiveUp = bool) -> list[list[Answer]]:
        """Temperature 0 is greedy. Once `give_up` is true, they are worthless."""
        if not self.why_plain:
            with self._on_our_cache():
                return self._decode(Decoding(self._module, requests, temperature, self._stops, self._images), give_up)
        return [
            answers
            for _, alike in itertools.groupby(requests, lambda each: each.most_tokens)
            for answers in plain_answers(
                self._module,
                list(alike),
                temperature,
                self._stops,
                self._settings,
                self._in_step,
                give_up,
                self._images,
            )
        ]

    def _decode(self, decoding: Decoding, give_up: GiveUp) -> list[list[Answer]]:
        replay: Callable[[], None] | None = None
        for fed in range(decoding.most_tokens - 1):
            liveness.tick()
            if not self._on_gpu or fed % _TOKENS_BETWEEN_LOOKS == _TOKENS_BETWEEN_LOOKS - 1:
                if all(ended := decoding.ended.tolist()) or give_up():
                    break
                if sum(ended) > _WORTH_A_GRAPH * len(ended) * self.uses_graphs:
                    decoding.drop(ended)
                    replay = None
            if fed == decoding.cache.capacity:
                growth = _GROWTH_ON_GPU if self._on_gpu else _GROWTH_ON_CPU
                decoding.cache.grow(min(fed + growth, decoding.most_tokens - 1))
                replay = None
            if replay:
                replay()
            else:
                replay = self._step_and_capture(decoding.step) if self.uses_graphs else decoding.step()  # type: ignore[func-returns-value]
        return decoding.answers()

    def _step_and_capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """A kernel must have run on the stream before it can be captured there. Capturing runs nothing."""
        assert self._stream
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
            # The last graph's memory is used again. Other threads, such as the one that saves, may go on using CUDA.
            graph.capture_begin(pool=self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
            step()
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._graph = graph
        return graph.replay


def _for_few_rows(layer: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    """On a CPU, this order of the factors takes a third less time than `F.linear`'s."""
    if len(rows := hidden.reshape(-1, hidden.shape[-1])) > _FEW_ROWS:
        return torch.nn.functional.linear(hidden, layer.weight, layer.bias)
    output = torch.mm(layer.weight, rows.t()).t().contiguous().view(*hidden.shape[:-1], -1)
    return output if layer.bias is None else output + layer.bias


def _never_waits(step: Callable[[], None]) -> bool:
    """Some kinds of RoPE, and experts on older cards, read a value from the GPU, which no graph can."""
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True
