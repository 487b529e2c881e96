"""Seeded manifests that the CRD accepts, however wrong they are."""

import random

from tests.support.jobs import manifest, merged

_KEYS = [
    "containers",
    "initContainers",
    "ephemeralContainers",
    "volumes",
    "env",
    "envFrom",
    "name",
    "image",
    "command",
    "resources",
    "limits",
    "requests",
    "volumeMounts",
    "mountPath",
    "affinity",
    "nodeAffinity",
    "requiredDuringSchedulingIgnoredDuringExecution",
    "nodeSelectorTerms",
    "matchExpressions",
    "tolerations",
    "securityContext",
    "capabilities",
    "drop",
    "value",
    "valueFrom",
    "ports",
    "serviceAccountName",
    "cpu",
]
_LEAVES = ["", "pytorch", "TRAINMASTER_ASSIGNMENT", "/scratch", "x" * 5000, 0, -1, 1.5, True, [], {}]
_HUGE = {"model": {"preset": "llama3-8b", "config": {"num_hidden_layers": 3600}}}
KNOWN = [
    {"podTemplate": {"spec": {"containers": [{"name": "pytorch", "env": {}}]}}},
    {"podTemplate": {"spec": {"containers": ""}}},
    {"podTemplate": {"metadata": {"labels": {"training.kubeflow.org/replica-type": "worker"}}}},
    {"resources": {"memory": "9" * 400}},
    {"model": {"preset": "gpt-124m", "config": {"model_type": "x" * 500_000}}},
    _HUGE | {"resources": {"nodes": 60, "gpu": {"type": "l4", "perNode": 72}}},
    _HUGE | {"resources": {"nodes": 4096, "gpu": {"type": "t4", "perNode": 72}}, "parallelism": {"tensor": 7}},
]


def _anything(rolls, depth):
    kind = rolls.random()
    if depth == 0 or kind < 0.25:
        return rolls.choice(_LEAVES)
    if kind < 0.5:
        return [_anything(rolls, depth - 1) for _ in range(rolls.randint(1, 2))]
    named = {"name": rolls.choice(["pytorch", "TRAINMASTER_ASSIGNMENT", "shm"])} if kind < 0.8 else {}
    return named | {rolls.choice(_KEYS): _anything(rolls, depth - 1) for _ in range(rolls.randint(1, 2))}


def _changes(rolls):
    container = {"name": "pytorch", rolls.choice(_KEYS): _anything(rolls, 3)}
    pod = rolls.choice([{"containers": [container]}, {rolls.choice(_KEYS): _anything(rolls, 4)}, {}])
    sizes = ["num_hidden_layers", "hidden_size", "num_attention_heads", "head_dim", "rope_scaling", "model_type"]
    config = {rolls.choice(sizes): rolls.choice([*_LEAVES, 1, 720, 3600, 2**21, 2**62])}
    gpu = {"type": rolls.choice(["t4", "h100-sxm", None]), "perNode": rolls.choice([1, 8, 60, 72])}
    return {
        "podTemplate": {"spec": pod},
        "model": {"preset": rolls.choice(["llama3-70b", "gpt-124m"]), "config": rolls.choice([{}, config])},
        "resources": {"nodes": rolls.choice([1, 2, 60, 2520]), "gpu": gpu | {"memory": rolls.choice([None, 0, "9T"])}},
        "training": {"globalBatchSize": rolls.choice([1, 720_720]), "sequenceLength": rolls.choice([2, 2048, 2**24])},
    }


def any_jobs(count, seed=0, **common):
    rolls = random.Random(seed)
    for number, changes in enumerate([*KNOWN, *(_changes(rolls) for _ in range(count))]):
        yield manifest(f"odd-{number}", **merged(changes, common))
