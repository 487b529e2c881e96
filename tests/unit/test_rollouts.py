"""How a GRPO job is planned, admitted and rendered."""

from datetime import datetime

import pytest

from tests.support.jobs import job, merged
from trainmaster.api.gauges import progress_values
from trainmaster.api.reasons import Failure
from trainmaster.api.report import Progress, TrainerStatus
from trainmaster.api.status import Status
from trainmaster.planning.advice import admit
from trainmaster.planning.plan import Planner
from trainmaster.reconcile import preparation
from trainmaster.reconcile.admission import admit_job
from trainmaster.reconcile.attempts import next_status
from trainmaster.reconcile.model import Cluster
from trainmaster.reconcile.policy import Policy
from trainmaster.rendering.namespace import Namespace
from trainmaster.rendering.pod import TrainerImage, pod_template

CLAIMS = dict.fromkeys(("data", "models", "code"), ("ReadWriteMany",))
CLUSTER = Cluster(claims=CLAIMS, namespace=Namespace(access_modes=CLAIMS))


def grpo_job(preset="llama3-8b", gpus=8, nodes=1, **rollouts):
    settings = {"rewards": [{"function": "pvc://code/rewards.py:is_right"}], "rollouts": rollouts}
    resources = {"nodes": nodes, "gpu": {"type": "h100-sxm", "perNode": gpus}}
    return job(task="grpo", grpo=settings, lora={}, resources=resources, model={"source": None, "preset": preset})


def test_the_sampler_gets_as_many_rows_as_fit():
    plans = [admit(Planner.of(grpo_job(gpus=gpus).spec)).plan for gpus in (1, 8)]
    assert [each.rollouts.rows_at_once for each in plans] == [32, 4]
    longer = job(**merged(grpo_job(gpus=1).spec.stated(), {"model": {"source": None}, "grpo": {"maxNewTokens": 4096}}))
    assert admit(Planner.of(longer.spec)).plan.rollouts.rows_at_once == 8


def test_a_model_too_large_for_one_gpu_is_sent_to_vllm_which_splits_it():
    with pytest.raises(Failure, match=r"grpo\.rollouts\.engine: vllm"):
        admit(Planner.of(grpo_job("llama3-70b").spec))
    plan = admit(Planner.of(grpo_job("llama3-70b", engine="vllm").spec)).plan
    assert (plan.gpus, plan.data_parallel, plan.rollouts.gpus, plan.rollouts.tensor) == (8, 4, 4, 2)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"gpus": 1}, "Set resources.gpu.perNode to 2 or more"),
        ({"nodes": 2, "rollouts": 3}, "a multiple of the 2 nodes"),
        ({"preset": "llama3-70b", "rollouts": 1}, "Set aside 2 on each node"),
    ],
)
def test_gpus_that_cannot_be_set_aside_are_refused(settings, problem):
    stated = grpo_job(
        **{key: value for key, value in settings.items() if key != "rollouts"}, engine="vllm"
    ).spec.stated()
    stated = merged(stated, {"grpo": {"rollouts": {"gpus": settings.get("rollouts")}}})
    with pytest.raises(Failure, match=problem):
        admit(Planner.of(job(**merged(stated, {"model": {"source": "hf://a/b"}})).spec))


def test_each_pod_has_vllm_beside_the_trainer_and_preparation_has_none():
    training = grpo_job(nodes=2, engine="vllm")
    trial = next_status(training, CLUSTER, Status(), admit_job(training, CLUSTER, Status()))
    pod = pod_template(training, trial, TrainerImage())["spec"]
    (trainer,), (server,) = pod["containers"], pod["initContainers"]
    assert [each["resources"]["limits"]["nvidia.com/gpu"] for each in (trainer, server)] == [4, 4]
    assert (trial.attempts[0].gpus, server["restartPolicy"], "envFrom" in server) == (16, "Always", False)
    assert all(each["readOnly"] for each in server["volumeMounts"] if each["name"].startswith("claim"))
    first = Status(plan=trial.plan, preparation=preparation.due(training, Status(), trial, CLUSTER, datetime.min))
    assert not pod_template(training, first, TrainerImage())["spec"].get("initContainers")


def test_an_admin_can_forbid_users_code_or_name_where_it_may_be():
    Policy(functions=("pvc://code/*",)).check(grpo_job().spec)
    with pytest.raises(Failure, match=r"spec.grpo.rewards\[0\].function: .* is not allowed"):
        Policy(functions=()).check(grpo_job().spec)


def test_prometheus_gets_reward_length_and_entropy():
    progress = Progress(step=1, max_steps=2, metrics={"reward": 0.5, "completionLength": 7, "entropy": 2, "loss": 9})
    found = dict(progress_values(TrainerStatus(progress=progress)))
    assert found == {"step": 1, "max_steps": 2, "reward": 0.5, "completion_length": 7, "entropy": 2}
