"""The passes and sizes with which a program is scheduled for a CPU."""

from __future__ import annotations

from pypto.backends.cpu.library import tasks
from pypto.backends.cpu.packing import packing_for
from pypto.backends.cpu.target import Processor
from pypto.passes.coarsen import coarsen_loops
from pypto.passes.fuse import fuse
from pypto.passes.nests import form_nests
from pypto.passes.target import Target


def target_for(processor: Processor) -> Target:
    return Target(
        before_lowering=(coarsen_loops,),
        after_lowering=(fuse, form_nests, packing_for(processor)),  # packing last: a `Pack` would split a nest
        short_rows=32,
        merged_rows=128,
        merged_elements=1 << 20,
        inline_depth=40,  # bounds recursion and register pressure
        min_transpose=8,
        masks_operands=False,
        computed_operand=1 << 14,
        group_stages=24,  # compile time grows faster than the size of a function
        whole_row_columns=tasks.COLUMNS,
        whole_row_rows=48,  # enough to share out among threads without splitting rows
    )
