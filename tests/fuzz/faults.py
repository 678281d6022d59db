"""Mistakes that could be made in the passes: a piece of a file's text, and what takes its place.

Each file is given with the motifs of `near_misses.py` that exercise it, or with the fuzzer that does: `strides`,
`gradients` or `triton`.
"""

SCHEDULES = "tests/passes/test_schedules.py::"
OPERANDS = "tests/backends/test_computed_operands.py"  # unrollings change the code, and not the schedule
LAYOUTS, KEYS = "tests/passes/test_layouts.py", "tests/passes/test_visible_keys.py"
STRIDES = "tests/frontend/test_strides.py"  # the fuzzer's arguments have two axes, and overlap in few ways

FAULTS = {
    ("backends/cpu/accumulation.py", "tiling"): [
        (
            " if x.buffer not in may_be_negative_zero",
            "",
            SCHEDULES + "test_adding_a_products_padding_clears_a_negative_zero",
        ),
        (" and is_current:", ":", SCHEDULES + "test_a_product_is_added_to_the_total_as_it_was_read"),
    ],
    ("passes/coarsen.py", "merging tiling"): [
        (" and prove_independence([loop], aliases)[loop.var] == Independence()", ""),
        ("ex.minimum(self._limit(extent), covered)", "covered"),
        ("else at % self._step for", "else at for"),
    ],
    ("passes/layouts.py", "viewed"): [
        ("at + before for at, (before, _)", "at for at, (before, _)", LAYOUTS),
        ("order.index(node.axis)", "node.axis", LAYOUTS),
    ],
    ("passes/visible_keys.py", "chain"): [
        ('self._apply("gt", end, 0)', 'self._apply("gt", end, -1)', KEYS),
        ("*(x.b for x in products)]", "]", KEYS),
    ],
    ("passes/retile.py", "merging tiling"): [
        ("return axis == node.axis", "return False"),
        ("isinstance(node, ir.Scan | ir.Sort) and ", "False and "),
    ],
    ("passes/disjointness.py", "sweep hazards"): [
        ("max(highs) - min(lows) < abs", "max(highs) - min(lows) <= abs"),
        ("len(shapes) == 1 and ", ""),
        ("highs.append(high_varying.high + ", "highs.append("),
        ("return aliases.origin(ref.buffer), ", "return aliases.group(ref.buffer), "),
        (", ref.dtype.bits, ref.shape[1:]", ", ref.dtype.bits"),
    ],
    ("backends/cpu/matmul/specialisation.py", "weights"): [
        (
            "if divisor > 0 and dividend.low >= 0 and rest.low >= 0 and rest.high < unit:",
            "if True:",
            "tests/passes/test_specialisation.py",
        ),
        ('unproved(fields["mask"])', "()", OPERANDS),
    ],
    ("backends/cpu/matmul/lookups.py", "weights"): [
        (".bit_length() + (low < 0)", ".bit_length()", OPERANDS),
        (" - index.low) % size + index.low", ") % size + index.low", OPERANDS),
        ("if others or self._lane in term.vars or", "if others or", OPERANDS),
    ],
    ("passes/slicing.py", "chain"): [
        ("ex.clamp(extent - side.start, side.valid or side.size)", "ex.clamp(extent, side.size)"),
        ("at - side.start for at, side in zip(view.index", "at for at, side in zip(view.index"),
    ],
    ("backends/cpu/short_rows.py", "pairs"): [
        (" or not group.rows_are_independent", ""),
        ("extent.is_const and 0 < extent.const <=", "0 < extent.high <="),
        ("(x.buffer, x.address) not in known", "False"),
    ],
    ("passes/views.py", "viewed"): [(" or not _stays_inside(view)", "")],
    ("passes/matmul_orientation.py", "lopsided"): [
        ("shape, ir.swapped(tile.valid), tile", "shape, ir.as_exprs(shape), tile")
    ],
    ("passes/copies.py", "copies"): [
        ("aliases.origin(node.target) is aliases.origin(node.source)", "node.target.dtype is node.source.dtype"),
        (" and target not in touched", ""),
        (" and not leaves_stale(block)", ""),
        ("[ir.Set(is_due, ZERO), ", "[ir.Set(is_due, ONE), "),
    ],
    ("passes/dead_code.py", "counting hazards"): [
        ("work += sources.pop(thing, ())", "work += sources.pop(thing, ())[-1:]"),
        ("work.append(parents[node])", "needed.add(parents[node])"),
        ("(*variables(node), state_read(node))", "(state_read(node),)"),
    ],
    ("schedule/fuse.py", "hazards"): [
        ("isinstance(node, ir.ReadScalar) and fuser.writes(node.ref.buffer)", "False"),
        ("(self._reads[memory] if access is stage.target else [])", "[]"),
        (" or not same_row(use.stage, use.access, stage, access, self._aliases)", ""),
        ("use.sweep + (not shares)", "use.sweep"),
        ("draft.after |= sources - {draft}", "pass"),
        ("&= same_row(stage, target, stage, target, self._aliases)", "&= True"),
        ("&= number == 0 and self._is_pointwise(stage)", "&= number == 0"),
        (" and readers == {number}", ""),
    ],
    ("passes/independence.py", "sweep"): [
        ("not _stay_apart(accesses, ", "not _stay_apart(writes, "),
        ("len({layout(each.ref, aliases) for each in accesses}) > 1 or ", ""),
        ("by_memory[aliases.group(each.ref.buffer)]", "by_memory[each.ref.buffer]"),
        ("if node.register not in private:", "if False:"),
        ("doubts[memory] = _suspect(accesses, loop, varying)", "pass"),
    ],
    ("passes/inlining.py", "hazards"): [
        ("isinstance(node, (ir.Concat, *_WHOLE))", "isinstance(node, (ir.Concat, *_WHOLE[2:]))"),
    ],
    ("passes/liveness.py", "counting"): [
        ("._replace(overwrites=frozenset())", ""),
        ("a.overwrites & b.overwrites", "a.overwrites | b.overwrites"),
        ("ir.Set | ir.Move | ir.Allocate", "ir.Set | ir.Move | ir.Allocate | ir.Store"),
        ("effect.writes - effect.reads - live", "effect.writes - effect.reads"),
        ("effect.writes - effect.reads - live", "effect.writes - live"),
    ],
    ("schedule/lower.py", "snapshot hazards counting packing"): [
        ("self.start[writer] if isinstance(writer, ir.Loop) else self.end[writer]", "self.end[writer]"),
        ("self._await(self._homes.popitem()[0])", "self._homes.popitem()"),
        ("elif lifetimes.last_use.get(tile, 0) > lifetimes.start[writer]:", "elif False:"),
        ("own = {self._aliases.group(tile.ref.buffer)}", "own = {tile.ref.buffer}"),
        ("not is_in_place(stage, x, self._aliases)", "False"),
        ("if buffer.addressed and not value.is_full:", "if False:"),
        ("within(index, tile.source.valid)", "within(index, as_exprs(tile.source.shape))"),
        ("if fits == ONE or self._target.masks_operands:", "if True:"),
    ],
    ("schedule/nests.py", "sweep"): [
        ("if table := self._written_table(ir.walk([nest.inspector])):", "if table := None:"),
        (" and not self._schedule.independence[inner.var].dependence", ""),
        (".doubts for loop in loops)", ".doubts for loop in loops[-1:])"),
        ("access.index, used, is_write)", "access.index, {}, is_write)"),
        ("if memory in doubts and ", "if memory in doubts and each.is_write and "),
    ],
    ("schedule/nests.py", "indexed"): [
        (
            "{self._memory(stage.target.buffer) for stage in self._stages}",
            "{self._memory(x.ref.buffer) for each in self._footprints.values() for x in each if x.is_write}",
        ),
    ],
    ("schedule/overlap.py", "hazards sweep"): [("[(a.index, a.index), (b.index, b.index)]", "[(a.index, a.index)]")],
    ("passes/registers.py", "counting"): [
        ("a.get(x) if a.get(x) == b.get(x) else None", "a.get(x)"),
        ("(*a.maps[0], *b.maps[0])", "a.maps[0]"),
        ("held.update(dict.fromkeys(varying[node]))", "pass"),
        ("= None if given.is_large", "= given * 0 if given.is_large"),
    ],
    ("passes/simplify.py", "snapshot hazards"): [
        ("self._forget(block)", "pass"),
        ("(type(node), version.number, *fields)", "(type(node), *fields)"),
        ("max([version.depth, *", "max([0, *"),
        ("if tile.only_narrows and", "if (tile.shape, tile.index) == (inner.shape, ir.axes(inner.shape)) and"),
        (' and store.mode == "set"', ""),
        ("ir.is_whole(store) and", "store.value.is_full and store.value.valid == buffer.shape and"),
    ],
    ("schedule/terms.py", "hazards packing"): [("unproved(term.mask + mask)", "unproved(mask)")],
    ("ir/bounds.py", "hazards packing"): [
        ("extent - 1 - at for at", "extent - at for at"),
        ("low + ex.minimum(stride, 0) * reach", "low"),
    ],
    ("backends/scratch.py", "hazards"): [
        (
            "self._spans[loops[depth]] if depth < len(loops) else (time, time)",
            "(time, time)",
            SCHEDULES + "test_what_a_loop_reads_keeps_its_memory_to_the_end_of_the_loop",
        ),
        ("live[0][0] < birth", "live[0][0] <= birth"),
    ],
    ("backends/cpu/matmul/packing.py", "packing"): [
        ("schedule.aliases.group(placing[0]) not in written and ", ""),
        ("(tile.start, *tile.strides", "(*tile.strides"),
        (", matmul.extents[-1], matmul.depth,", ", matmul.depth,"),
        (" or operand.padded is not None", ""),
    ],
    ("passes/strides.py", "strides"): [
        ("var.expr if value is None else value for", "var.expr if value is None else 1 for", STRIDES),
        ("if origin != number and ", "if number and "),
        (" if target.strides or source.strides:", " if target.strides and source.strides:"),
    ],
    ("ir/views.py", "strides"): [
        ("elif known[-1] is None and self.strides[-2:-1] == (1,):", "elif known[-1] is None:"),
        (" <= period - width(b, period)", "", STRIDES),
    ],
    ("gradients/reverse.py", "gradients"): [
        ("trips - 1 - var.expr if dependence or doubts else", "trips - 1 - var.expr if doubts else"),
        ("trips - 1 - var.expr if dependence or doubts else", "trips - 1 - var.expr if dependence else"),
        (" and not is_injective(store):", " and False:"),
        (" and original.ref.buffer not in self._kept:", " and False:"),
        ("written_in(loop.body) if dependence else doubts", "set()"),
        ("self._writer.create(adjoint)", "pass"),
    ],
    ("gradients/sums.py", "gradients"): [("(loop.trips + (chunks - 1)) // chunks", "loop.trips // chunks")],
    ("gradients/tapes.py", "gradients"): [("outer) + own,)", "outer) * 0 + own,)", "tests/gradients/test_memory.py")],
    ("backends/triton/accesses.py", "triton"): [
        ("if group not in self._written:", "if True:"),
        ("if adds:", "if False:"),
    ],
    ("backends/triton/scatters.py", "triton"): [("rank.value.to(INT64) > own", "rank.value.to(INT64) < own")],
    ("backends/triton/inspectors.py", "triton"): [
        ("(field(low, a) <= field(high, b))", "(field(low, a) < field(high, b))")
    ],
    ("backends/triton/residency.py", "triton"): [(" and self._stay_apart(each)", "")],
}
