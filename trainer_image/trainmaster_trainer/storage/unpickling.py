"""Reads a checkpoint's pickles without running them. Who can write to an output must not get the job's secrets."""

import os
import pickle
from types import SimpleNamespace
from typing import IO, Any

from torch.distributed.checkpoint import filesystem

from trainmaster_trainer.storage.paths import StoragePath

# Plain records, which is all that torch and Megatron put in a checkpoint's .metadata.
_ALLOWED = {
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "torch": "Size float64 float32 bfloat16 float16 int64 int32 int16 int8 uint8 bool",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata "
    "BytesStorageMetadata ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.planner": "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData",
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, "").split():
            raise pickle.UnpicklingError(f"a checkpoint has no use for {module[:100]}.{name[:100]}")
        return super().find_class(module, name)


def _load(file: IO[bytes]) -> Any:
    return _MetadataUnpickler(file).load()


def restrict_unpickling() -> None:
    """For the whole process, since Megatron opens torch's reader by itself, in several places."""
    vars(filesystem)["pickle"] = SimpleNamespace(load=_load, dump=pickle.dump)
    # This overrides even a caller that asks torch.load for a plain pickle. Some images set the opposite.
    os.environ["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
    os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)


def has_plain_metadata(checkpoint: StoragePath) -> bool:
    with (checkpoint / ".metadata").open() as file:
        try:
            return isinstance(_load(file), filesystem.Metadata)
        except (pickle.UnpicklingError, EOFError):
            return False
