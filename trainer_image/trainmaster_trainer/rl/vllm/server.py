"""One node's vLLM server: starts it, gives it weights and prompts, and starts it again if it dies or hangs."""

import asyncio
import contextlib
import functools
import math
import os
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx
import numpy as np

from trainmaster.api.base import Json
from trainmaster.api.reasons import Failure, Reason
from trainmaster.api.units import format_duration
from trainmaster_trainer.sampling.base import Answer, Request
from trainmaster_trainer.storage.paths import StoragePath

_MOST_TRIES = 3  # for one batch
_SLOW_FACTOR = 12  # starting and loading show no progress, and get this many times the patience
_MOST_CONNECTIONS = 512
_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\S* (\S+)$", re.MULTILINE)
_CAUSE = re.compile(r"\w*(Error|Exception)\b.*|.*not found")
_VARIABLES = dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1") | {
    "VLLM_LOGGING_LEVEL": "WARNING",
    # These open the endpoints that load weights. The server has no port, only a socket in the pod's own folder.
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_SERVER_DEV_MODE": "1",
}
T = TypeVar("T")


class _Down(Exception):
    """Its text completes "the server ..."."""


@dataclass(frozen=True)
class Weights:
    """One version. Its name is never used again, so nothing cached for an earlier one can be served for it."""

    name: str
    folder: Path


@functools.cache
def start_keeper(folder: Path, ranks: int, gpus: int) -> None:
    """Once, outside a pod, where no container waits to run it. It gets the GPUs that follow the ranks' own."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(ranks + gpus)))
    variables = {
        name: value
        for name, value in os.environ.items()
        if not re.match(r"(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_|PYTORCH_CUDA", name)
    }
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[ranks : ranks + gpus])
    command = [sys.executable, "-I", str(folder / "keeper.py"), str(os.getpid())]
    subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, start_new_session=True)


class Server:
    def __init__(
        self, folder: Path, base: Path | None, options: list[str], patience: float, note: Callable[[str], None]
    ) -> None:
        """`base`: the model that each version is an adapter of. Without one, each is a whole model."""
        self._folder, self._base, self._options, self._note = StoragePath(str(folder), str(folder)), base, options, note
        self._patience, self._id, self._loaded = patience or math.inf, "", ""
        self._is_closed = False
        (self._folder / "order.json").write_json({})
        (self._folder / "keeper.py").write(Path(__file__).with_name("keeper.py").read_bytes())

    def close(self) -> None:
        self._is_closed = True
        (self._folder / "order.json").write_json({})

    def answers(
        self, weights: Weights, requests: Sequence[Request], temperature: float, stops: list[int]
    ) -> list[list[Answer]]:
        for tries in range(1, _MOST_TRIES + 1):
            try:
                return asyncio.run(self._answers(weights, requests, temperature, stops))
            except _Down as down:
                if self._is_closed:  # and a sweep's next trial may have ordered its own
                    return []
                problem, self._id = f"vLLM {down}", ""
                if tries < _MOST_TRIES:
                    self._note(f"{problem}. It is started again, and no step is lost.")
        raise Failure(Reason.ROLLOUT_SERVER_FAILED, f"{problem}, {_MOST_TRIES} times in a row. Its log has more.")

    async def _answers(
        self, weights: Weights, requests: Sequence[Request], temperature: float, stops: list[int]
    ) -> list[list[Answer]]:
        if is_new := not self._id:
            self._order(weights)
        transport = httpx.AsyncHTTPTransport(
            uds=self._socket, limits=httpx.Limits(max_connections=_MOST_CONNECTIONS, max_keepalive_connections=0)
        )
        async with httpx.AsyncClient(
            transport=transport, base_url="http://vllm", timeout=None, trust_env=False
        ) as client:
            if is_new:
                await self._watched(client, self._until_ready(client), _SLOW_FACTOR, "did not start")
            if self._loaded != weights.name:
                await self._watched(
                    client, self._load(client, weights), _SLOW_FACTOR, f"did not load weights {weights.name}"
                )

            async def complete_all() -> list[list[Answer]]:
                return await asyncio.gather(
                    *(self._complete(client, weights, each, temperature, stops) for each in requests)
                )

            return await self._watched(client, complete_all(), 1, "wrote no token")

    @property
    def _socket(self) -> str:
        return (self._folder / f"{self._id}.sock").path

    def _order(self, weights: Weights) -> None:
        """Each has a socket of its own, so a server that hangs is never taken for its successor."""
        self._id, self._loaded = uuid.uuid4().hex[:8], "" if self._base else weights.name
        command = [
            "vllm",
            "serve",
            str(self._base or weights.folder),
            "--uds",
            self._socket,
            "--served-model-name",
            "policy",
            *self._options,
        ]
        (self._folder / "order.json").write_json({"id": self._id, "command": command, "variables": _VARIABLES})

    async def _until_ready(self, client: httpx.AsyncClient) -> None:
        while True:
            with contextlib.suppress(httpx.TransportError):
                if (await client.get("/health")).is_success:
                    return
            await asyncio.sleep(0.3)

    async def _load(self, client: httpx.AsyncClient, weights: Weights) -> None:
        if not self._base:
            await _post(
                client, "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights.folder)}}
            )
        else:
            if self._loaded:
                await _post(client, "/v1/unload_lora_adapter", {"lora_name": self._loaded})
            await _post(client, "/v1/load_lora_adapter", {"lora_name": weights.name, "lora_path": str(weights.folder)})
        self._loaded = weights.name

    async def _complete(
        self, client: httpx.AsyncClient, weights: Weights, request: Request, temperature: float, stops: list[int]
    ) -> list[Answer]:
        body: Json = {
            "model": weights.name if self._base else "policy",
            "cache_salt": weights.name,
            "prompt": request.prompt,
        }
        body |= {
            "n": len(request.seeds),
            "seed": request.seeds[0] >> 1,
            "temperature": temperature,
            "max_tokens": request.most_tokens,
        }
        body |= {"stop_token_ids": stops, "logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        choices = sorted(
            (await _post(client, "/v1/completions", body)).json()["choices"], key=lambda each: each["index"]
        )
        if len(choices) != len(request.seeds) or any(
            each["finish_reason"] not in ("stop", "length") for each in choices
        ):
            raise _Down("broke off an answer")
        log_probs = [np.array(each["logprobs"]["token_logprobs"], np.float32) for each in choices]
        # It tells no entropy. The mean surprise of sampled tokens is an estimate of it without bias.
        return [Answer.of(each["token_ids"], own, -own, stops) for each, own in zip(choices, log_probs, strict=True)]

    async def _watched(self, client: httpx.AsyncClient, work: Coroutine[Any, Any, T], factor: int, symptom: str) -> T:
        """A server whose engine hangs still answers /health, so its count of tokens is watched."""
        task, limit = asyncio.ensure_future(work), factor * self._patience
        counted, moved_at = None, time.monotonic()
        while not (await asyncio.wait([task], timeout=1))[0]:
            self._check_alive()
            with contextlib.suppress(httpx.HTTPError):
                if (
                    now := _COUNTERS.findall((await client.get("/metrics", timeout=httpx.Timeout(5, pool=1))).text)
                ) != counted:
                    counted, moved_at = now, time.monotonic()
            if time.monotonic() - moved_at > limit:
                raise _Down(f"hung: it {symptom} in {format_duration(limit)}")
        try:
            return task.result()
        except httpx.TransportError as error:
            await asyncio.sleep(1)  # for the keeper to say why
            self._check_alive()
            raise _Down(f"is gone ({type(error).__name__})") from error

    def _check_alive(self) -> None:
        if self._is_closed:
            raise _Down("was closed")
        if (ended := (self._folder / "ended.json").read_json() or {}).get("id") == self._id:
            causes = [
                found[0] for line in ended["log"] if (found := _CAUSE.search(line)) and "See root cause" not in line
            ]
            raise _Down(f"ended with status {ended['status']}" + (f" ({causes[-1][:400]})" if causes else ""))


async def _post(client: httpx.AsyncClient, path: str, body: Json) -> httpx.Response:
    answer = await client.post(path, json=body)
    if answer.is_client_error:  # no restart would change that
        raise Failure(
            Reason.INVALID_SPEC,
            f"spec.grpo.rollouts: vLLM refused {path} ({answer.text[:400]}). Use its default image, or builtin.",
        )
    if not answer.is_success:
        raise _Down(f"failed at {path} ({answer.text[:300]})")
    return answer
