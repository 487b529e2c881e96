"""Muon and 8-bit AdamW against torch's and torchao's own, and each optimizer across restarts and layouts."""

from functools import partial
from unittest import mock

import pytest
import torch
from torchao.optim import AdamW8bit

from tests.support import hooks
from tests.support.architectures import load, on_rows, plain_loss, save_tiny, token_rows
from tests.support.jobs import merged, write_rows
from tests.support.marks import in_acceptance
from tests.trainer.test_resume import assert_same_run
from trainmaster.api.recipe import Optimizer
from trainmaster_trainer.engines.fsdp2.optimizers.base import Slot
from trainmaster_trainer.engines.fsdp2.optimizers.muon import Muon

pytestmark = pytest.mark.slow
ROWS = token_rows()
ADAM = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}  # so that torchao's blocks are rows too


@pytest.fixture
def tiny(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    return lambda kind, **changes: on_rows(save_tiny(kind, tmp_path / kind, **changes), rows)


def by_decay(parameters):
    return [
        {"params": [each for each in parameters if (each.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]


def torchs_muon(model):
    hidden = [value for name, value in model.named_parameters() if ".layers." in name and value.ndim == 2]
    others = [value for value in model.parameters() if value not in set(hidden)]
    return [torch.optim.Muon(hidden, 1e-3, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(by_decay(others), **ADAM)]


def torchaos_adamw(model):
    return [AdamW8bit(by_decay(list(model.parameters())), **ADAM)]


@pytest.mark.parametrize(
    ("name", "reference", "sizes"), [("muon", torchs_muon, {}), ("adamw8bit", torchaos_adamw, WIDE)]
)
def test_from_the_same_gradients_it_makes_the_librarys_weights(train, tiny, tmp_path, name, reference, sizes):
    settings = merged(tiny("llama", **sizes), {"optimizer": {"name": name, "gradientClip": 0}})
    result = train(hook=partial(hooks.note_gradients, tmp_path / "noted"), **settings)
    model = load(settings["model"]["source"])
    optimizers = reference(model)
    for loss, gradients in zip(result.losses, torch.load(tmp_path / "noted"), strict=True):
        assert plain_loss(model, ROWS).item() == pytest.approx(loss, abs=1e-4)
        for key, parameter in model.named_parameters():
            parameter.grad = gradients[key]
        with torch.compiler.set_stance("force_eager"):
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(load(result.folder / "model").state_dict(), model.state_dict(), atol=3e-7, rtol=0)


# Muon orthogonalizes in bf16, and 8-bit moments round coarsely. Both magnify a difference in the last bit.
@pytest.mark.parametrize(("name", "tolerance"), [in_acceptance("adamw", 1e-5), ("muon", 1e-3), ("adamw8bit", 1e-4)])
def test_it_resumes_to_the_bit_offloaded_or_not_and_under_another_layout_to_rounding(train, tiny, name, tolerance):
    changes = {"training": {"maxSteps": 4}, "optimizer": {"name": name}, "parallelism": {"expert": 2}}
    settings = merged(tiny("qwen3_moe", hidden_size=64, moe_intermediate_size=32), changes)
    offloaded, expected = merged(settings, {"optimizer": {"offload": True}}), train(ranks=2, **settings)
    train("same", 2, hook=partial(hooks.stop_during_step, 2), expect="Preempted", **offloaded)
    assert_same_run(train("same", 2, **offloaded), expected)

    train("moved", 3, **merged(offloaded, {"training": {"maxSteps": 2}, "parallelism": {"expert": 1}}))
    assert train("moved", 2, **settings).losses == pytest.approx(expected.losses, abs=tolerance)
    other = merged(settings, {"optimizer": {"name": "muon" if name == "adamw" else "adamw"}})
    assert "optimizer.name was" in train("moved", 2, expect="OutputConflict", **other).message


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (2, {"lora": {}}),
        in_acceptance(4, {"parallelism": {"tensor": 2}}),
        in_acceptance(4, {"parallelism": {"replicate": 2}}),
    ],
    ids=["lora", "tensor", "replicated"],
)
def test_muon_on_several_ranks_follows_one(train, ranks, changes):
    one = train(optimizer={"name": "muon"}, lora=changes.get("lora"))
    assert train(ranks=ranks, optimizer={"name": "muon"}, **changes).losses == pytest.approx(one.losses, abs=1e-3)
    assert train(lora=changes.get("lora")).losses != pytest.approx(one.losses, abs=1e-3)


def test_a_large_matrix_on_a_cpu_gets_torchs_direction_to_bf16s_rounding():
    torch.manual_seed(0)
    weights, gradient = torch.zeros(2, 130, 520), torch.randn(130, 520)
    with mock.patch("torch.distributed.get_world_size", lambda: 1):
        muon = Muon(Optimizer())
    muon.update([Slot(weights[0], gradient, {"momentum": torch.zeros_like(gradient)})], 1e-3)
    (theirs := torch.nn.Parameter(weights[1])).grad = gradient
    torch.optim.Muon([theirs], 1e-3, adjust_lr_fn="match_rms_adamw").step()
    assert (weights[0] - theirs).norm() < 0.02 * theirs.norm()
