"""The passes and sizes with which a program is scheduled for a GPU. No size has been tuned on one."""

from pypto.backends.triton.sweeps import forward_scans, hold_single_rows, split_sorts
from pypto.backends.triton.turning import reduce_longest_first, turn_reductions, turn_scan_stores
from pypto.passes.coarsen import coarsen_loops
from pypto.passes.matmul_orientation import transpose_matmuls
from pypto.passes.peeling import peel_loops
from pypto.passes.split_rows import split_rows
from pypto.passes.stores import align_stores
from pypto.passes.tuning import BlockSizes, Merging
from pypto.passes.views import hoist_views
from pypto.schedule.fuse import fuse
from pypto.schedule.nests import form_nests
from pypto.schedule.target import Target

TARGET = Target(
    before_lowering=(
        coarsen_loops,
        peel_loops,
        split_rows,
        transpose_matmuls,
        hoist_views,
        align_stores,
        reduce_longest_first,
        turn_reductions,
        turn_scan_stores,
    ),
    after_lowering=(split_sorts, fuse, hold_single_rows, forward_scans, form_nests),
    merging=Merging(short_side=128, rows=512, columns=128, elements=1 << 20),  # a matmul then fills a grid by itself
    gemv_columns=0,
    # Scores of dynamic size could outgrow any memory. Static ones stay whole, and fill the grid.
    blocks=BlockSizes(256 << 10, 64, 64, 64, cached_depth=0, epilogue_columns=256, cuts_static=False),
    inline_depth=40,
    min_transpose=None,  # a block is read down its rows as fast as along them
    masks_operands=True,
    splits_matmul_rows=False,
    stores_by_rows=True,
    isolates_scatters=True,
    computed_operand=1,
    group_stages=24,
    whole_row_columns=256,  # with 16 rows, the 4,096 elements that a program keeps in registers
    whole_row_rows=48,
)
