"""A job's first loss and gradients beside those of another library."""

from functools import partial

import pytest
import torch

from tests.support import hooks
from tests.support.jobs import merged

LAYOUTS = {
    "one rank": {"ranks": 1, "training": {"microBatchSize": 6}},
    "two ranks, small micro-batches": {"ranks": 2, "training": {"microBatchSize": 1, "packing": False}},
}


def first_step(train, folder, **settings):
    hook = partial(hooks.instead_of_training, hooks.save_gradients, folder / "gradients")
    train(hook=hook, **merged(settings, {"training": {"maxSteps": 1}}))
    return torch.load(folder / "gradients")[0]


def assert_same_step(found, loss, model, prefix=""):
    model.zero_grad()
    loss.backward()
    expected = {
        name.removeprefix(prefix): each.grad for name, each in model.named_parameters() if each.grad is not None
    }
    assert found.pop("loss").item() == pytest.approx(loss.item(), abs=1e-5)
    assert max(each.abs().max() for each in expected.values()) > 1e-3
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
