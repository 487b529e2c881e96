"""The names of tokenized sources in the output's cache."""

from dataclasses import dataclass

from trainmaster_trainer.output.cache import find_cached
from trainmaster_trainer.output.folder import OutputFolder
from trainmaster_trainer.output.scores import digest
from trainmaster_trainer.run.inputs import Input
from trainmaster_trainer.run.resolve import ResolvedJob
from trainmaster_trainer.runtime.world import World

READING_VERSION = 3  # raise it when the same rows would be tokenized or stored differently


@dataclass(frozen=True)
class SourceKeys:
    version: int
    settings: object
    is_earlier_run: bool
    for_functions: set[str]

    @classmethod
    def of(cls, job: ResolvedJob, output: OutputFolder, world: World) -> "SourceKeys":
        """A run that has trained keeps the tokens that it began with, for as long as its cache holds them."""
        settings = job.identity.tokenizing_settings(job.spec, job.model)
        if job.earlier and job.is_earlier_run and job.earlier.reading != READING_VERSION:
            then = cls(job.earlier.reading, settings, True, job.spec.sources_for_functions)
            if world.on_leader(lambda: all(find_cached(output, then.key(each)) for each in job.identity.inputs)):
                return then
        return cls(READING_VERSION, settings, job.is_earlier_run, job.spec.sources_for_functions)

    def key(self, item: Input, as_chats: bool = False) -> str:
        entry = item.entry.model_dump(exclude={"weight"}, exclude_defaults=True)
        rules = (
            ("with rows", item.entry.source in self.for_functions),
            ("as chats", as_chats),
            ("as before", self.is_earlier_run and self.version == READING_VERSION),
        )
        return digest(self.version, self.settings, entry, item.contents, *(name for name, holds in rules if holds))
