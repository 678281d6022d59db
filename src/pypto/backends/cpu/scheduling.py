"""The passes and sizes with which a program is scheduled for a CPU."""

from __future__ import annotations

from pypto.backends.cpu.accumulation import accumulate_in_place
from pypto.backends.cpu.matmul import tasks
from pypto.backends.cpu.matmul.lookups import find_lookups
from pypto.backends.cpu.matmul.packing import packing_pass
from pypto.backends.cpu.processor import Processor
from pypto.backends.cpu.short_rows import lengthen_rows
from pypto.passes.coarsen import coarsen_loops
from pypto.passes.layouts import choose_layouts
from pypto.passes.matmul_orientation import transpose_matmuls
from pypto.passes.reductions import split_reductions
from pypto.passes.split_rows import split_rows
from pypto.passes.stores import align_stores
from pypto.passes.tuning import BlockSizes, Merging
from pypto.passes.views import hoist_views
from pypto.schedule.fuse import fuse
from pypto.schedule.nests import form_nests
from pypto.schedule.target import Target

BLOCK_BYTES, BLOCK_ROWS = 256 << 10, 48  # two such tiles share L2 with the right operands
COMPUTED_OPERAND = 1 << 14


def target_for(processor: Processor) -> Target:
    return Target(
        before_lowering=(
            coarsen_loops,
            accumulate_in_place,
            split_rows,
            transpose_matmuls,
            choose_layouts,
            hoist_views,
            align_stores,
            split_reductions,
        ),
        # Nests come first: a `Pack` would split one, and an inspector needs indices that stay within their rows.
        after_lowering=(fuse, form_nests, lengthen_rows, find_lookups, packing_pass(processor)),
        merging=Merging(short_side=128, rows=32 * tasks.ROWS, columns=tasks.COLUMNS, elements=1 << 20),
        gemv_columns=8,
        blocks=BlockSizes(
            BLOCK_BYTES,
            BLOCK_ROWS,
            256,
            tasks.ROWS,
            cached_depth=512,
            epilogue_columns=tasks.COLUMNS,
            skips_hidden_keys=True,
        ),
        inline_depth=40,  # bounds recursion and register pressure
        min_transpose=8,
        masks_operands=False,
        splits_matmul_rows=True,
        stores_by_rows=False,
        isolates_scatters=False,
        computed_operand=COMPUTED_OPERAND,
        group_stages=24,  # compile time grows faster than the size of a function
        whole_row_columns=tasks.COLUMNS,
        whole_row_rows=48,  # enough to share out among threads without splitting rows
    )
