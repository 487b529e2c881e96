"""The logs that pods leave in the output. The first line of each says whose it is."""

import re

from pydantic import AwareDatetime, ValidationError

from trainmaster.api.base import Record

_NAME = re.compile(r"(attempt|preparation)-(\d{1,18})-node-(\d{1,9})(-\d+)?\.log")


class LogOrigin(Record):
    job: str | None = None  # its UID. Logs of format versions 1 and 2 have only what their names say
    attempt: int  # of a preparation, the one that follows it
    is_preparation: bool
    node: int
    started_at: AwareDatetime | None = None

    @property
    def stem(self) -> str:
        return f"{'preparation' if self.is_preparation else 'attempt'}-{self.attempt}-node-{self.node}"

    def header(self) -> bytes:
        return self.model_dump_json(by_alias=True).encode() + b"\n"

    @classmethod
    def of_name(cls, name: str) -> "LogOrigin | None":
        match = _NAME.fullmatch(name)
        return match and cls(attempt=int(match[2]), is_preparation=match[1] == "preparation", node=int(match[3]))


class KeptLog(Record):
    origin: LogOrigin
    text: str

    @classmethod
    def parse(cls, named: LogOrigin, content: str) -> "KeptLog":
        first, _, rest = content.partition("\n")
        try:
            return cls(origin=LogOrigin.model_validate_json(first), text=rest)
        except ValidationError:
            return cls(origin=named, text=content)
