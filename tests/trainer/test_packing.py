import numpy as np
import pytest
import torch

from tests.support import reference
from trainmaster_trainer.data.batches import collate
from trainmaster_trainer.data.examples import Example
from trainmaster_trainer.engines.fsdp2.outputs import Root


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("first_length", [5, 12], ids=["unequal", "equal"])
@torch.no_grad()
def test_changing_one_packed_example_does_not_move_the_next(data, name, first_length):
    model, _ = reference.load(data / name)
    second = np.arange(50, 62)
    alone = model(torch.tensor(second)[None]).logits[0]
    root = Root(model, sequence_length=12, kernel=None)
    root.use_packed_attention(True)

    def second_logits(first):
        batch = collate([(Example(first, first),), (Example(second, second),)], packed=True)
        return root(batch, lambda outputs: outputs.logits())[-12:]

    assert torch.equal(second_logits(np.arange(first_length)), second_logits(np.arange(first_length) + 100))
    torch.testing.assert_close(second_logits(np.arange(first_length)), alone, atol=1e-5, rtol=0)
