"""Faults to put into a rank, from outside the product's code. Each is passed as functools.partial(hook, ...)."""

import contextlib
import functools
import json
import os
import pkgutil
import signal
import time
from datetime import timedelta
from pathlib import Path


def _intercept(target, call_number, rank, action):
    """Runs `action` before the given call, or every call, of `module:Class.method` or `module:function`."""
    owner_name, _, attribute = target.replace(":", ".").rpartition(".")
    owner = pkgutil.resolve_name(f"trainmaster_trainer.{owner_name}")
    original, calls = getattr(owner, attribute), []

    def intercepted(*arguments, **options):
        calls.append(None)
        if call_number in (None, len(calls)) and rank in (None, int(os.environ["RANK"])):
            action()
        return original(*arguments, **options)

    setattr(owner, attribute, intercepted)


def signal_at(target, call_number, number=signal.SIGTERM, rank=None):
    _intercept(target, call_number, rank, lambda: os.kill(os.getpid(), number))


def several(*calls):
    for name, *arguments in calls:
        globals()[name](*arguments)


def stop_during_step(step, rank=0):
    signal_at("training.trainer:Trainer.train_step", step, rank=rank)


def raise_at(target, call_number, error, rank=None):
    def fail():
        raise error

    _intercept(target, call_number, rank, fail)


def set_constant(module, name, value):
    owner = pkgutil.resolve_name(f"trainmaster_trainer.{module}")
    assert hasattr(owner, name)
    setattr(owner, name, value)


def delay(target, seconds, collective_timeout):
    """Makes one piece of work take longer than a collective may."""
    set_constant("runtime.world", "_COLLECTIVE_TIMEOUT", timedelta(seconds=collective_timeout))
    _intercept(target, 1, None, lambda: time.sleep(seconds))


def instead_of_training(inspect, *arguments):
    """Calls `inspect(loop, ...)` with everything set up, then exports the weights as they are."""
    from trainmaster_trainer.training.trainer import Trainer

    def run(loop):
        inspect(loop, *arguments)
        return loop.export()

    Trainer.fit = run


def nothing(*_):
    """For instead_of_training, to get the first weights exported."""


def compare_frozen_weights_after_training(file):
    """Writes how many of the base's tensors there are, and how many differ from what was loaded."""
    from trainmaster_trainer.training.trainer import Trainer

    original = Trainer.fit

    def run(loop):
        before = {name: tensor.clone() for name, tensor in loop.engine.weights()}
        outcome = original(loop)
        changed = [name for name, tensor in loop.engine.weights() if not tensor.equal(before[name])]
        file.write_text(f"{len(before)} {len(changed)}")
        return outcome

    Trainer.fit = run


def count_graphs(file):
    """Traces as the compiler does, without its slow code generation. Writes the count of graphs after each step."""
    import torch

    from trainmaster_trainer.training.trainer import Trainer

    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    original, counts = Trainer.train_step, []

    def train(*arguments):
        original(*arguments)
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        file.write_text(json.dumps(counts))

    Trainer.train_step = train


def plan_fp8():
    """The planner refuses it without a GPU, where torchao can only emulate it."""
    from trainmaster.planning.plan import Planner
    from trainmaster_trainer.engines.fsdp2 import float8

    Planner.precision = "fp8-mixed"
    float8.Float8LinearConfig = functools.partial(float8.Float8LinearConfig, emulate=True)


def sleep_at(target, call_number, seconds, rank=None):
    _intercept(target, call_number, rank, lambda: time.sleep(seconds))


def wait_for_file_at(target, file):
    def wait():
        while not os.path.exists(file):
            time.sleep(0.1)

    _intercept(target, 1, None, wait)


def cpu_for_a_gpu():
    """For nodes that advertise GPUs and have none."""
    import torch

    from trainmaster_trainer.runtime.world import World

    World.claim_device = lambda *_: torch.device("cpu")


def out_of_memory(target, call_number, rank=None):
    import torch

    raise_at(target, call_number, torch.OutOfMemoryError("CUDA out of memory"), rank)


def fill_disk_at(target, call_number, file):
    def fill():
        with contextlib.suppress(OSError), open(file, "wb", buffering=0) as hog:
            while hog.write(bytes(1 << 16)):
                pass
        os.truncate(file, os.path.getsize(file) - (1 << 17))  # enough for small files, not for a checkpoint

    _intercept(target, call_number, 0, fill)


def create_at(target, call_number, file):
    _intercept(target, call_number, 0, file.touch)


def observe_gpu(folder, backend="inductor"):
    from tests.null_gpu.observation import observe

    observe(folder, backend)


def limit_graphs(count):
    set_constant("engines.fsdp2.compiling", "_MOST_GRAPHS", count)


def choose_megatron_with_a_tensor_split():
    from trainmaster.planning import search

    search.step_seconds = lambda _, choice, __: 1 + ((choice.layout.engine, choice.layout.tensor) != ("megatron", 2))


def write_variables(file):
    def write():
        if os.environ["RANK"] == "0":
            Path(file).write_text(json.dumps({name: os.environ[name] for name in os.environ if "CUDA" in name}))

    _intercept("training.trainer:Trainer.train_step", 1, None, write)


def time_reference_scores(file):
    """Writes the seconds of each micro-batch of a frozen model that scores rows. Loading it is not counted."""
    import torch

    from trainmaster_trainer.engines.fsdp2.frozen import ShardedFrozenModel

    original = ShardedFrozenModel.forward_each

    def forward_each(model, draws):
        started = time.perf_counter()
        yield from original(model, draws)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        with open(file, "a") as seconds:
            print(time.perf_counter() - started, file=seconds)

    ShardedFrozenModel.forward_each = forward_each


def save_gradients(loop, file):
    """For instead_of_training: the loss and the whole gradients of each step's examples, at the first weights."""
    import torch

    from trainmaster_trainer.engines.fsdp2.sharding import local, whole

    engine, found = loop.engine, []
    for name, parameter in engine.trainable.items():
        if "lora_B" in name:  # or the other matrix would have no gradient
            local(parameter.detach()).fill_(0.01)
    engine.apply_update = lambda *_: found.append(
        {name: whole(value.grad).clone() for name, value in engine.trainable.items()}
    )
    for step in range(1, loop.corpus.max_steps + 1):
        loss = engine.step(loop.batch_for(step), 0, 0).loss
        found[-1]["loss"] = torch.tensor(loss)
    if loop.world.is_leader:
        torch.save(found, file)


def forget_ancestors():
    """As in a model that mixes tokens outside its attention."""
    from trainmaster_trainer.engines.attention import Pack

    Pack.as_forest = lambda pack, *_: pack


def small_blocks(rows, cores):
    """So that a small file is spread over worker processes."""
    from trainmaster_trainer.data import tokenizing
    from trainmaster_trainer.tasks import blocks

    tokenizing._ROWS_PER_CALL, blocks._BLOCKS_ALONE = rows, 1
    os.sched_getaffinity = lambda _: range(cores * int(os.environ["WORLD_SIZE"]))


def use_attention_kernel(kernel, file):
    from tests.support import cuda_on_cpu

    cuda_on_cpu.use_attention_kernel(kernel, file)


def use_fused_adam():
    from tests.support import cuda_on_cpu

    cuda_on_cpu.use_fused_adam()


def record_first_step(file):
    from tests.null_gpu.observation import record_first_step

    record_first_step(file)


def note_gradients(file):
    """Of each step of a run that trains as usual."""
    import torch

    from trainmaster_trainer.engines.fsdp2.engine import Fsdp2Engine
    from trainmaster_trainer.engines.fsdp2.sharding import whole

    update, found = Fsdp2Engine.apply_update, []

    def noting(engine, *arguments):
        found.append({name: whole(value.grad).clone() for name, value in engine.trainable.items()})
        if os.environ["RANK"] == "0":
            torch.save(found, file)
        update(engine, *arguments)

    Fsdp2Engine.apply_update = noting


def unlike_answers():
    """On the null GPU all are the same, and training would compute only one of them."""
    import random

    from trainmaster_trainer.sampling.base import Answer

    of, rolls = Answer.of, random.Random(0)
    Answer.of = lambda tokens, *rest: of(rolls.choices(range(100, 400), k=len(tokens)), *rest)


def with_commits(commits):
    assignment = json.loads(os.environ["TRAINMASTER_ASSIGNMENT"])
    os.environ["TRAINMASTER_ASSIGNMENT"] = json.dumps(assignment | {"commits": commits})


def starve_experts(*numbers):
    """No token chooses these experts. Their routers' choices move on to the next ones."""
    from trainmaster_trainer.adapters.lora import experts as adapted
    from trainmaster_trainer.models import experts

    run = experts.run_experts

    def without_them(module, hidden_states, top_k_index, top_k_weights, **named):
        for number in numbers:
            top_k_index = top_k_index.masked_fill(top_k_index == number, max(numbers) + 1)
        return run(module, hidden_states, top_k_index, top_k_weights, **named)

    adapted.run_experts = without_them
    experts.ALL_EXPERTS_FUNCTIONS.register(experts.GROUPED_EXPERTS, without_them)


def count_calls(target, file):
    """The file gets a character for each."""

    def note():
        with open(file, "a") as notes:
            notes.write(".")

    _intercept(target, None, None, note)


def note_embeddings(file):
    """Each micro-batch's, and whether they have a gradient."""
    import torch

    from trainmaster_trainer.engines.fsdp2.outputs import Outputs

    pooled, seen = Outputs.pooled, []

    def noting(outputs):
        seen.append(((vectors := pooled(outputs)).requires_grad, vectors.detach()))
        torch.save(seen, file)
        return vectors

    Outputs.pooled = noting


def exhaust_memory_at(target, call_number):
    """For a pod with a limit of 1 GiB."""
    _intercept(target, call_number, None, lambda: b"x" * (2 << 30))
