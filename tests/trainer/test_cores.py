"""A pod sees all its node's cores, and must keep busy only those that it was given."""

import os
import subprocess
import sys

import pytest

from trainmaster_trainer.runtime.cores import granted_cores

PERIOD = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/trainer", {"pod/cpu.max": "50000 100000\n", "pod/trainer/cpu.max": "max 100000\n"}, 1),
        ("3:cpuset:/x\n2:cpu,cpuacct:/kubepods/trainer", PERIOD | {"cpu/cpu.cfs_quota_us": "200000\n"}, 2),
        ("2:cpu:/", PERIOD | {"cpu/cpu.cfs_quota_us": "-1\n"}, None),
    ],
)
def test_the_quota_is_read_from_either_version_of_cgroups(tmp_path, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert granted_cores(tmp_path) == cores


def test_a_pod_that_requested_one_core_of_a_large_node_has_one_worker_and_one_thread():
    script = """
import os, torch
from trainmaster.api.placement import Resources
from trainmaster_trainer.runtime.world import World
os.sched_getaffinity = lambda _: range(96)
print(World(Resources()).node_cores, torch.get_num_threads())
"""
    variables = {name: text for name, text in os.environ.items() if name != "OMP_NUM_THREADS"}
    variables |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": "0", "TRAINMASTER_CORES": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["1 1"], done.stderr
