"""The passes and sizes with which a program is scheduled for a GPU. No size has been tuned on one."""

import math

from pypto.passes.coarsen import coarsen_loops
from pypto.passes.fuse import fuse
from pypto.passes.nests import form_nests
from pypto.passes.target import Target

TARGET = Target(
    before_lowering=(coarsen_loops,),
    after_lowering=(fuse, form_nests),
    short_rows=32,
    merged_rows=128,  # the tallest block of a product
    merged_elements=1 << 20,
    inline_depth=40,
    min_transpose=8,
    masks_operands=True,
    computed_operand=math.inf,
    group_stages=24,
    whole_row_columns=256,  # with 16 rows, the 4,096 elements that a program keeps in registers
    whole_row_rows=48,
)
