"""What goes on beside the steps. A callback is called on every rank."""

import gc
from dataclasses import dataclass

from trainmaster_trainer.output.compiled import CompileCache
from trainmaster_trainer.output.launches import LaunchLog
from trainmaster_trainer.output.profiles import Profiler
from trainmaster_trainer.runtime.world import World

WARM_UP_STEPS = 2  # which compile and allocate
_STEPS_BETWEEN_COLLECTIONS = 50


class Callback:
    def before_step(self, step: int) -> None:
        pass

    def after_first_step(self, step: int) -> None:
        """Of this launch."""

    def after_step(self, step: int, is_last: bool) -> None:
        """And after its validation, if it has one."""

    def after_save(self) -> None:
        pass

    def wants_a_turn(self) -> bool:
        """On this rank, for work that the ranks must do together."""
        return False

    def take_turn(self) -> None:
        """Between two steps, if any rank wanted it."""


@dataclass
class Profiling(Callback):
    profiler: Profiler

    def before_step(self, step: int) -> None:
        self.profiler.before_step(step)

    def after_step(self, step: int, is_last: bool) -> None:
        self.profiler.after_step(step, is_last)


@dataclass
class KeepCompiledCode(Callback):
    cache: CompileCache

    def wants_a_turn(self) -> bool:
        return self.cache.has_news

    def take_turn(self) -> None:
        self.cache.keep()


@dataclass
class LogLaunch(Callback):
    log: LaunchLog
    world: World

    def after_first_step(self, step: int) -> None:
        if self.world.is_leader:
            self.log.write(firstStep=step)

    def after_save(self) -> None:
        if self.world.is_leader:
            self.log.write()


@dataclass
class CollectGarbage(Callback):
    """Left to itself, each rank's collector would pause at another step, and all would wait each time."""

    steps: int = 0

    def after_step(self, step: int, is_last: bool) -> None:
        self.steps += 1
        if is_last:
            gc.enable()
        elif self.steps == WARM_UP_STEPS:
            gc.collect()
            gc.freeze()  # what exists now lives to the end, and need not be looked at again
            gc.disable()
        elif self.steps % _STEPS_BETWEEN_COLLECTIONS == 0:
            gc.collect()
