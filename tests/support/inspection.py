"""Looks into a rank's Megatron engine. For hooks.instead_of_training."""

import json

import numpy as np
import torch

from trainmaster_trainer.data.batches import collate
from trainmaster_trainer.data.batching import RankBatch
from trainmaster_trainer.data.examples import Example


def save_logits(loop, tokens, file):
    def loss(outputs, *_):
        logits = gather_from_tensor_model_parallel_region(outputs.stage._logits(*outputs.head_inputs()))
        if loop.world.rank == loop.world.size - 1:
            torch.save(logits[:, : outputs.stage.true_vocabulary], file)
        return logits.new_zeros(()), logits.new_zeros(loop.engine.objective.width)

    from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region

    example, loop.engine.objective.loss = Example(np.array(tokens), np.array(tokens)), loss
    loop.engine.evaluate(RankBatch([collate([(example,)], loop.engine.batching.packed)], [], None))
    del loop.engine.objective.loss  # the export validates


def save_training_state(loop, file):
    engine, modes = loop.engine, []
    (stage,) = engine._stages
    stage.decoder.register_forward_pre_hook(lambda module, _: modes.append(module.training))
    share = loop.batch_for(1)
    engine.evaluate(share)
    engine.step(share, 1e-3, seed=0)
    optimizer = engine._optimizer.megatron
    groups = optimizer.optimizer.param_groups
    facts = {
        "modes": modes,
        "parameters": sorted({str(parameter.dtype) for parameter in stage.parameters()}),
        "gradients": sorted({str(parameter.main_grad.dtype) for parameter in stage.parameters()}),
        "masters": sorted({str(shard.dtype) for group in groups for shard in group["params"]}),
        "decay": {
            name: groups[optimizer.model_param_group_index_map[value][0]]["weight_decay"]
            for name, value in stage.named_parameters()
        },
    }
    file.write_text(json.dumps(facts))
