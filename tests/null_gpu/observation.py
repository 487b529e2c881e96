"""Counts, inside a rank, what would cost time or memory on a real card."""

import ctypes
import itertools
import json
import os
from collections import Counter
from pathlib import Path

from tests.null_gpu.cards import is_active
from tests.null_gpu.routing import route_evenly
from tests.support.jobs import read_rows


def observe(folder, backend="inductor"):
    """Writes a line of running totals to FOLDER/counts.RANK after each step, validation and save."""
    import torch
    from torch._dynamo.output_graph import OutputGraph

    from trainmaster_trainer.output.saving import Saver
    from trainmaster_trainer.training.trainer import Trainer

    if is_active():
        route_evenly()
    os.environ["NULL_LOG"] = f"{folder}/nccl"
    if backend != "inductor":
        torch.compiler.set_stance(force_backend=backend)
    compile_graph, graph_runs, variants = OutputGraph.call_user_compiler, [], Counter()

    def compile_counting(*arguments):
        code = arguments[0].root_tx.f_code
        # Unpacking 4-bit weights is compiled for each kind of matrix, whichever block it is in.
        variants[code, torch.is_grad_enabled()] += code.co_name != "_decode"
        graph = compile_graph(*arguments)
        return lambda *inputs: (graph_runs.append(None), graph(*inputs))[1]

    OutputGraph.call_user_compiler = compile_counting

    def note(event):
        counters, memory = torch._dynamo.utils.counters, torch.cuda.memory_stats()
        line = {name: device_count(name) for name in ("syncs", "graph_launches", "cudnn_plans", "pinned_bytes")} | {
            "event": event,
            "graphs": counters["stats"]["unique_graphs"],
            "most_variants": max(variants.values(), default=0),
            "graph_runs": len(graph_runs),
            "graph_breaks": list(counters["graph_break"]),
            "cache_misses": counters["inductor"]["fxgraph_cache_miss"],
            "allocated": memory["allocated_bytes.all.peak"],
            "reserved": memory["reserved_bytes.all.peak"],
            "retries": memory["num_alloc_retries"],
        }
        with Path(folder, f"counts.{os.environ['RANK']}").open("a") as file:
            print(json.dumps(line), file=file)

    def after(owner, method, event):
        original = getattr(owner, method)
        setattr(owner, method, lambda *arguments: (original(*arguments), note(event))[0])

    after(Trainer, "train_step", "step")
    after(Trainer, "validate", "validation")
    after(Saver, "start", "save")


def device_count(name):
    """0 on a real GPU, which has no such counters."""
    if counter := getattr(ctypes.CDLL(None), f"null_{name}", None):
        counter.restype = ctypes.c_long
        return counter()
    return 0


def read_counts(folder):
    """Each rank's lines."""
    return [read_rows(file) for file in sorted(Path(folder).glob("counts.*"))]


def growth_in_steps(lines, key):
    """How much a total grew from each step to the next, where nothing else came between."""
    pairs = itertools.pairwise(lines)
    return [after[key] - before[key] for before, after in pairs if before["event"] == after["event"] == "step"]


def record_first_step(file):
    """Writes each operator of the first step, with its inputs' shapes. The profiler also sees inside compiled code."""
    import torch

    from trainmaster_trainer.engines.stepping import SteppingEngine

    step = SteppingEngine.step

    def recorded(*arguments):
        SteppingEngine.step = step
        step(*arguments)  # compiles
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            result = step(*arguments)
        file.write_text(json.dumps([[event.name, event.input_shapes] for event in profile.events()]))
        return result

    SteppingEngine.step = recorded
