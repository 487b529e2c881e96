"""A server's init container: copies models out of buckets. Its arguments are a location and a folder, in turns."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.runtime.failures import name_failure
from trainmaster_trainer.runtime.redaction import redact
from trainmaster_trainer.storage.locations import locate

_NEEDED = (".safetensors", ".json", ".jinja", ".txt", ".model", ".tiktoken")
_AT_ONCE = 8


def download(location: str, target: Path) -> None:
    folder = locate(location, {})
    names = [name for name in folder.sizes(depth=2) if name.endswith(_NEEDED) and ".." not in name.split("/")]
    if not any(name.endswith(".safetensors") for name in names):
        raise Failure(Reason.MODEL_NOT_FOUND, f"{location} holds no weights. Deploy once the job has succeeded.")

    def copy(name: str) -> None:
        (file := target / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        folder.fs.get_file((folder / name).path, str(file))

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        list(threads.map(copy, names))


def main() -> None:
    try:
        for location, target in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
            download(location, Path(target))
    except Exception as error:
        sys.exit(redact(name_failure(error).message))


if __name__ == "__main__":
    main()
