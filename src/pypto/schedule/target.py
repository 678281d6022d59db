"""What a backend tells the scheduler: its lists of passes, and how the shared ones are tuned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pypto.ir.nodes import Program
from pypto.passes.tuning import Tuning
from pypto.schedule.nodes import Schedule


@dataclass(frozen=True)
class Target(Tuning):
    before_lowering: tuple[Callable[[Program, Target], Program], ...]
    after_lowering: tuple[Callable[[Schedule, Target], None], ...]  # these change the schedule in place
