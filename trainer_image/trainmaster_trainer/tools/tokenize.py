"""`trainmaster tokenize`."""

import glob
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainmaster.api.inputs import DataSource
from trainmaster.api.reasons import Failure, Reason
from trainmaster_trainer.data.indexed import is_index, write_indexed
from trainmaster_trainer.data.sources import find_source
from trainmaster_trainer.data.tally import Tally
from trainmaster_trainer.models.files import ModelFiles
from trainmaster_trainer.models.tokenizer import load_tokenizer
from trainmaster_trainer.storage.locations import locate
from trainmaster_trainer.tasks.pretraining import tokenize_documents


def tokenize(
    entries: list[DataSource], tokenizer_location: str, output: str, volumes: dict[str, str]
) -> tuple[int, int]:
    """Writes PREFIX.bin and PREFIX.idx, or after an error nothing. Returns the numbers of documents and tokens."""
    files = [locate(f"{output}.{ending}", volumes) for ending in ("bin", "idx")]
    if any(file.exists() for file in files) and not is_index(files[1]):
        raise Failure(
            Reason.OUTPUT_CONFLICT, f"--output: {output}.bin or .idx exists, and is no token file. Use another."
        )
    sources = [find_source(entry, "SOURCE", "train", volumes, {}) for entry in entries]
    tokenizer = load_tokenizer(ModelFiles("--tokenizer", tokenizer_location, volumes))

    def sequences() -> Iterator[tuple[list[int], bool]]:
        for source in sources:
            yield from tokenize_documents(
                tokenizer, source.rows([("text",)], whole_texts=True), len(tokenizer), Tally()
            )

    target = files[0].parent
    with tempfile.TemporaryDirectory(dir=target.staging() if target.is_local else None, prefix=".") as folder:
        documents, tokens = write_indexed(Path(folder, "new"), sequences(), len(tokenizer))
        if not tokens:
            raise Failure(Reason.BAD_DATA, "The sources hold no text.")
        for file in files:
            shutil.move(Path(folder, f"new.{file.name[-3:]}"), target.staging() / file.name)
            target.publish(glob.escape(file.name))
    return documents, tokens
