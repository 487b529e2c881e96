"""Pages whose names people also use, such as README.md. Ours end in a checksum, and no other is ever overwritten."""

import hashlib
import re

from trainmaster_trainer.storage.paths import StoragePath

_MOST_BYTES = 64 << 20


def _signed(content: bytes) -> bytes:
    return content + f"<!-- trainmaster {hashlib.sha256(content).hexdigest()[:16]} -->\n".encode()


def is_ours(file: StoragePath) -> bool:
    if not file.exists() or file.is_folder() or file.size() > _MOST_BYTES:
        return False
    with file.open() as opened:
        content = opened.read()
    return content == _signed(content[: -len(_signed(b""))])


def beside(file: StoragePath) -> StoragePath:
    return file.parent / f"trainmaster-{file.name}"


def write_signed(file: StoragePath, text: str) -> StoragePath | None:
    """Gives where it went, which is beside the user's file if there is one."""
    place = next((each for each in (file, beside(file)) if not each.exists() or is_ours(each)), None)
    if place:
        for left in place.parent.children():  # by a kill during an earlier write
            if re.fullmatch(rf"{re.escape(place.name)}\.[0-9a-f]{{8}}\.partial", left.name):
                left.remove()
        place.write(_signed(text.encode(errors="replace") + b"\n"))
    return place
