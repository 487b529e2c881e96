"""Imported once by the server from which test ranks are forked. It must not start CUDA, which no fork survives."""

import gc
import importlib
import importlib.util
import os
import warnings
from unittest import mock

warnings.filterwarnings("ignore", module="megatron")
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")

importlib.import_module("trainmaster_trainer")  # which quietens torchao
# transformers imports torchao, which asks what card there is if there is one.
with mock.patch("torch.cuda.is_available", return_value=False):
    importlib.import_module("torchao.prototype.safetensors.safetensors_support")
importlib.import_module("torch.utils._triton").has_triton.cache_clear()

for module in (
    "trainmaster_trainer.run.main",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.bert.modeling_bert",
    # Megatron imports Transformer Engine, which starts CUDA.
    *([] if importlib.util.find_spec("transformer_engine") else ["trainmaster_trainer.engines.megatron.engine"]),
    "peft",
    "torchmetrics.functional.text",
    "tests.support.training",
    "tests.support.hooks",
):
    importlib.import_module(module)

# Each would otherwise cost every run a fifth of its time: a thousand regular expressions, and collecting the above.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()
