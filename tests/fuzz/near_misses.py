"""Small kernels that a pass may optimise, or very nearly may. A wholly random program is seldom either."""

import functools

from tests.fuzz.generator import Array, Generator

ROWS, SIDE = 64, 8
FP32 = "DT_FP32"
# Each motif, and a little more than the number of ways in which it can miss.
MISSES = {"sweep": 34, "merging": 16, "packing": 9, "slabs": 16, "copies": 6}
MISSES |= {"joined": 7, "reshaped": 8, "tall": 5, "tiling": 30, "chain": 22, "weights": 9}
MISSES |= {"pairs": 12, "viewed": 12, "lopsided": 5}
MISSES |= dict.fromkeys(["hazards", "snapshot", "counting", "indexed"], 1)  # these are random throughout


class NearMisses(Generator):
    COLUMNS = ("STATIC",)

    def __init__(self, rng):
        super().__init__(rng)
        self.columns = rng.choice([16, 16, 16, 80])
        self.parameters = [Array(name, (ROWS, self.columns), FP32) for name in "abcd"]
        self.memories = self.parameters[:2]
        self.motif = rng.choice([*MISSES, "sweep", "sweep", "hazards", "hazards", "hazards", "counting"])
        if self.motif == "weights":
            self.parameters[2] = Array("c", (ROWS, self.columns), "DT_INT8")
        # One miss would hide another, so a kernel has few.
        self.misses = {rng.randrange(MISSES[self.motif]) for _ in range(rng.choice([1, 1, 1, 2]))}

    def body(self):
        getattr(self, self.motif)()

    def usually(self, usual, *misses):
        chosen = [misses[number] for number in sorted(self.misses) if 0 <= number < len(misses)]
        self.misses = {number - len(misses) for number in self.misses}
        return chosen[0] if chosen else usual

    def open(self, header):
        self.emit(header)
        self.depth += 1

    def repeat(self, trips):
        self.open(f"for {(index := self.name('i'))} in pypto.loop({trips}):")
        return index

    def maybe_repeat_or_branch(self, odds):
        """Gives the depth to come back to."""
        depth, entry = self.depth, f"table[{self.rng.randrange(12)}]"
        if self.rng.random() < odds:
            self.rng.choice([lambda: self.repeat(f"{entry} % 3"), lambda: self.open(f"if {entry} % 2:")])()
        return depth

    def sweep(self):
        """A loop whose iterations each have their own tile."""
        rng, step, width = self.rng, self.rng.choice([1, 2, 4]), self.columns
        self.emit(f"carried, at = d[0:{step}, :], 0")
        self.emit(f"spare = pypto.full([{step}, {width}], 1, {FP32})")
        i = self.repeat(rng.choice(["4", "5", "table[1] % 3 + 3"]))
        tile, column = rng.choice([i, i, f"(5 - {i})", f"table[{i}]"]), "0"
        if rng.random() < 0.2:
            self.emit(f"first = table[{i}]")
            tile = "first"
        if rng.random() < 0.4:
            j, width = self.repeat(2), width // 2
            column = self.usually(f"{j} * {width}", f"{j} * {width - 1}", "0")
            tile = self.usually(tile, f"({tile} + {j})", f"({tile} * 2 + {j})")
        usual = f"{tile} * {step}"

        def row():
            shifts = [f"{usual} + {x}" for x in (1, -1, step, "table[0] % 3", f"table[{i}] % 2", f"{i} % 2")]
            return self.usually(usual, *shifts, f"{tile} * {step + 1}", f"{tile} // 2 * {step}", "2")

        shape = [self.usually(step, step + 1), width]
        source = self.usually(rng.choice("abbc"), "wide", "wide")
        if source == "wide":
            self.emit(f"wide = pypto.reshape(a, [{ROWS // 2}, {self.columns * 2}], inplace=True)")
        self.emit(f"t = pypto.view({source}, {shape}, [{row()}, {column}]) + 1.0")
        extras = [
            ["carried[:] = carried + 1.0", f"t = t + pypto.view(carried, {shape}, [0, 0])"],
            ["pypto.assemble(t, [0, 0], spare)", f"t = pypto.view(spare, {shape}, [0, 1]) + t"],
            [
                f"if table[{i}] % 2:",
                f"    spare[:] = c[{i} : {i} + {step}, :]",
                f"pypto.assemble(spare, [{usual}, 0], d)",
            ],
            [f"at = at + table[{i}] % 2 + {step}", "pypto.assemble(t, [at, 0], d)"],
            [f"table[{i} + {rng.randint(0, 1)}] = (table[{i}] + {rng.randint(1, 2)}) % 12"],
            [f"pypto.assemble(t * 2.0, [{usual} + {rng.choice([0, 1, step])}, {column}], a)"],
            [f"t = t + pypto.sum(pypto.index_select(a[0:{ROWS}, 0:{width}], 0, table[{i} : {i} + 2]), 0, True)"],
            [f"pypto.scatter_update(d, -2, pypto.view(rows, [1, 2], [0, {i} * {rng.randint(1, 2)}]), c[{i}:{i} + 2])"],
            ["d[:] = a"],
        ]
        chosen = self.usually([], *extras)
        if any("rows" in line for line in chosen):
            self.emit("rows = pypto.reshape(table, [1, 12], inplace=True)")
        for line in chosen:
            self.emit(line)
        self.emit(f"pypto.assemble(t, [{row()}, {column}], a)")

    def merging(self):
        """A few rows at a time by one matrix, in iterations that may be merged."""
        height = self.rng.choice([1, 2, 16])
        i = self.repeat(self.rng.choice(["3", "table[1] % 3 + 2"]))
        row = f"{i} * {height}"
        valid = self.usually(height, f"pypto.min({height * 2 + 1} - {row}, {height})", f"{height} - {i}")
        self.emit(f"t = pypto.view(a, [{height}, 16], [{self.usually(row, i)}, 0], valid_shape=[{valid}, 16])")
        weights = f"pypto.view(c, [16, 16], [{self.usually(0, row, row)}, 0], valid_shape=[16, 16])"
        self.emit(f"p = pypto.matmul(t, {weights}, {FP32})")
        below = "pypto.view(p, p.shape, [1, 0], valid_shape=p.valid_shape)"
        apart = self.rng.choice(["p", "p - pypto.amax(p, 1, True)", f"p + c[0:{height}, 0:16]"])
        epilogue = self.usually(apart, *["p - pypto.amax(p, 0, True)"] * 2, below)
        self.emit(f"p = pypto.clip({epilogue}, -99, 99)")
        target = self.usually("d", "a", "b", "c")
        self.emit(f"pypto.assemble(p, [{row} + {self.rng.choice([0, 1, 3])}, 0], {target})")
        if self.usually(False, True):
            self.emit(f"pypto.assemble(p + 1.0, [{row} + 4, 0], {target})")

    def tiling(self):
        """A product in tiles, with a running total, whose loops over rows and over columns may be merged."""
        rng, side, depth = self.rng, self.rng.choice([1, 4, 4, 6]), 8
        self.emit(f"total, count = pypto.full([{side}, {side}], 1, {FP32}), 0")
        rows, columns = rng.choice([3 * side, 3 * side - 1, "table[1] % 9 + 3"]), rng.choice([2 * side + 1, 2 * side])
        i, j = self.repeat(rng.choice(["3", f"({rows} + {side - 1}) // {side}"])), self.repeat(rng.choice([2, 3]))
        corner, shape = f"[{i} * {side}, {j} * {side}]", [side, side]
        start = rng.choice(
            [f"pypto.full({shape}, 0, {FP32})"] * 3 + [f"pypto.view(b, {shape}, {corner})", "c[:{0}, :{0}]"]
        )
        self.emit(f"total = {self.usually(start.format(side), 'total', f'pypto.full({shape}, -0.0, {FP32})')}")
        k = self.repeat(self.usually(rng.choice(["2", "table[2] % 3"]), f"{i} + 1", f"{j} + 1"))
        valid = self.usually(f"pypto.min({rows} - {i} * {side}, {side})", max(side - 1, 1), f"{side} - {i}")
        row, column = self.usually(f"{i} * {side}", i, f"{i} * {side} + {j}"), f"{j} * {side}"
        self.emit(f"x = pypto.view(a, [{side}, {depth}], [{row}, {k} * {depth}], valid_shape=[{valid}, {depth}])")
        valid = f"pypto.min({columns} - {column}, {side})"
        self.emit(f"y = pypto.view(c, [{side}, {depth}], [{column}, {k} * {depth}], valid_shape=[{valid}, {depth}])")
        self.emit(f"p = pypto.matmul(x, {self.usually('y', 'x')}, {FP32}, b_trans=True)")
        adding, first = ["total = total + p"], f"if pypto.is_loop_begin({self.usually(k, i)}):"
        begun = [first, "    total[:] = p", "else:", "    total[:] = total + p"]
        misses = [
            ["total = total + p", f"count = count + {k}", "table[11] = count"],
            ["total = total + p", f"pypto.assemble(p, [{i} * {side} + {k}, {j} * {side}], b)"],
            ["total = pypto.transpose(total, 0, 1) + p"],
            ["old = total + 0.0", "total[:] = total * 2.0", "total[:] = old + p"],
            [f"total = pypto.view(total, {shape}, [1, 0], valid_shape={shape}) + p"],
        ]
        in_memory = [f"pypto.assemble(pypto.view(b, {shape}, {corner}) + p, {corner}, b)"]
        for line in self.usually(rng.choice([adding, adding, begun, in_memory]), *misses):
            self.emit(line)
        self.depth -= 1
        apart = ["total", f"total + c[0:1, {column} : {column} + {side}]", "total - pypto.amax(total, 1, True)"]
        mixed = [
            "pypto.cumsum(total, -1)",
            "total - pypto.amax(total, 0, True)",
            f"total + pypto.full({shape}, {j}, {FP32})",
        ]
        result = self.usually(rng.choice(apart), *mixed, "pypto.clip(1.0 / total, -0.001, 0.001)")
        place = self.usually(corner, f"[{i} * {side} + {j}, 0]", f"[{i}, {j} * {side}]")
        self.emit(f"pypto.assemble({result}, {place}, {self.usually('d', 'a', 'c')})")

    def chain(self):
        """A product, a sweep along its rows and another product, which may be done in blocks of rows."""
        rng, rows = self.rng, self.rng.choice([4, 13, 24])
        head = self.repeat(2) if rng.random() < 0.3 else "0"
        batch = rng.choice([[], [2], [1, 2]])
        valid = [*batch, rng.choice([rows, rows, "table[1] + 2"]), 4]
        for name, source, height in [("q", "a", rows), ("k", "c", 8), ("v", "b", 8)]:
            whole = f"{source}[{head} : {head} + {height * (2 if batch else 1)}, 0:4]"
            self.emit(f"{name} = pypto.reshape({whole}, {[*batch, height, 4]})")
        self.emit(f"q = pypto.view(q, q.shape, {[0] * len(valid)}, valid_shape=[{', '.join(map(str, valid))}])")
        self.emit(f"s = pypto.matmul(q, k, {FP32}, b_trans=True)")
        ones = [1] * len(batch)
        mask = f"pypto.reshape(c[0:{rows}, 8:16], {[*ones, rows, 8]})"
        down = f"pypto.reshape(pypto.arange({rows}), {[*ones, rows, 1]})"
        causal = f"pypto.ge({down}, pypto.reshape(pypto.arange(8), {[*ones, 1, 8]}))"
        apart = [f"s + {mask} * 2.0", f"pypto.where({causal}, s, -3.0)", "s - pypto.amax(s, -1, True)"]
        apart += ["pypto.cumsum(s, -1)", "pypto.topk(s, 8, -1)[0]", f"s + pypto.matmul(q, v, {FP32}, b_trans=True)"]
        below = f"pypto.view(s, s.shape, {[0] * len(batch) + [1, 0]}, valid_shape=s.valid_shape)"
        mixed = [
            "s - pypto.amax(s, -2, True)",
            "s - pypto.amax(s, 0, True)",
            below,
            "pypto.concat([s, s], -1)[..., 4:12]",
        ]
        mixed.append(f"pypto.matmul(pypto.matmul(s, s, {FP32}, b_trans=True), pypto.sign(s), {FP32})")
        self.emit(f"s = pypto.clip({self.usually(rng.choice(apart), *mixed)}, -9, 9)")
        self.emit(self.usually("pass", "a[0:, :] = c[0:9, :]", "top = pypto.amax(s, -1, True)"))
        self.emit(f"p = pypto.matmul(s, v, {FP32})")
        if any("top =" in line for line in self.lines):
            self.emit(f"d[60:, 0:] = pypto.reshape(pypto.amax(top, -2, True), [1, {2 if batch else 1}])")
        target = self.usually("d", "a", "b", "c")
        self.emit(
            f"whole = pypto.reshape({target}, {[*batch, ROWS // (2 if batch else 1), self.columns]}, inplace=True)"
        )
        result = rng.choice(["p", "p", "p - pypto.amax(p, -2, True)", "pypto.transpose(p, -2, -1)"])
        self.emit(f"pypto.assemble({result}, [{'0, ' * len(batch)}{rng.choice([0, 3])}, {head} * 4], whole)")

    def weights(self):
        """A product whose right operand is unpacked and scaled, and may never be stored."""
        rng, dtype = self.rng, self.rng.choice([FP32, FP32, "DT_BF16", "DT_FP16"])
        outputs, groups, half = rng.choice([3, 16, 21]), rng.choice([1, 2, 3]), rng.choice([4, 16, 16])
        i, rows = self.repeat(2) if rng.random() < 0.3 else "0", rng.choice([1, 1, 3, 8, 20])
        depth, corner = 2 * groups * half, self.usually(i, 50, -1)
        self.emit(f"p = pypto.view(c, [{outputs * groups}, {half}], [{corner}, 0])")
        self.emit(f"p = pypto.reshape(p, [{outputs}, {groups}, {half}])")
        nibbles = ["p & 15, (p >> 4) & 15", "(p >> 2) & 7, (p & 3) - 4", "p, p"]
        self.emit(f"codes = pypto.cast(pypto.concat([{rng.choice(nibbles)}], -1), {dtype}) - {rng.choice([0, 8])}.0")
        scale = rng.choice([[outputs, groups, 1], [outputs, 1, 1], [1, 1, 2 * half]])
        self.emit(f"scale = pypto.reshape(pypto.view(b, [{scale[0]}, {scale[1] * scale[2]}], [0, 0]), {scale})")
        self.emit(f"w = pypto.reshape(codes * pypto.cast(scale, {dtype}), [{outputs}, {depth}])")
        if across := rng.random() < 0.3:
            outputs, depth = depth, outputs
        valid = self.usually(depth, depth - 1, f"table[2] * 9 % {depth}")
        live = rng.choice([rows, rows, f"table[1] % {rows + 1}"])
        self.emit(f"x = pypto.cast(pypto.view(a, [{rows}, {depth}], [{i}, 0], valid_shape=[{live}, {valid}]), {dtype})")
        self.emit(self.usually("pass", "b[0:, :] = a[9:12, :]", "c[0:, :] = c[7:9, :]"))
        self.emit(f"y = pypto.matmul(x, w, {FP32}, b_trans={not across})")
        self.emit(f"pypto.assemble(pypto.clip(y, -4, 4) if {i != '0'} else y, [{i} * 20, 0], {self.usually('d', 'b')})")

    def packing(self):
        """Rows from a table by one matrix, which may be packed ahead of the loop."""
        width, outer = self.columns, self.repeat(2) if self.rng.random() < 0.3 else "0"
        i = self.repeat(self.rng.choice(["4", "table[1] % 4 + 1"]))
        corner = self.usually(f"{outer}, 0", f"{i}, 0", "table[0] + 50, 0", "-1, 0")
        valid = self.usually(f"16, {width}", f"16 - {i}, {width}", f"16, {width} - {i}")
        weights = f"pypto.view(c, [16, {width}], [{corner}], valid_shape=[{valid}])"
        self.emit(f"p = pypto.matmul(pypto.view(a, [12, 16], [table[{i}] * 4, 0]), {weights}, {FP32})")
        self.emit(f"pypto.assemble(pypto.clip(p, -99, 99), [{i} * 12, {outer} * 8], {self.usually('d', 'b', 'c')})")

    def hazards(self):
        """Square tiles that are read, kept and written back, all in one corner of two tensors."""
        if self.rng.random() < 0.5:
            self.emit(f"local = pypto.full([{SIDE}, {SIDE}], 2, {FP32})")
            self.memories.append(Array("local", (SIDE, SIDE), FP32))
        for _ in range(self.rng.randint(4, 9)):
            self.statement()
        for number, tile in enumerate([*self.rng.sample(self.tiles, min(len(self.tiles), 2)), self.tile()]):
            self.emit(f"pypto.assemble({tile.name}, [{number * 2 * SIDE}, 0], d)")

    def offset(self, size):
        return self.rng.choice(["0"] * 4 + ["1", "table[2] % 2", *self.indices, *self.scalars])

    def view(self, source, shape=None):
        return super().view(source, shape or [SIDE, SIDE])

    def store(self, tile=None):
        self.rng.choice([functools.partial(super().store, tile)] * 6 + [self.scatter])()

    def scatter(self):
        """Many rows, or many columns, go to the same place."""
        self.emit(f"whole = pypto.reshape({self.rng.choice('ab')}, [{ROWS}, {self.columns}], inplace=True)")
        values = f"c[0:4, 0:{self.columns}]"
        places = f"pypto.cast(pypto.abs({values}), DT_INT32)"
        by_rows = f"index_put_(whole, (pypto.reshape(({places})[0:1, 0:4], [4]),), {values})"
        self.emit(f"pypto.{self.rng.choice([by_rows, f'scatter_(whole, 1, {places}, {values} + d[0:4, :])'])}")

    def scalar(self):
        name, entry = self.name("s"), f"table[{self.rng.randint(2, 3)}]"
        self.emit(f"{entry} = ({entry} + 1) % 3")
        self.emit(f"{name} = table[2] % 3")
        self.scalars.append(name)

    def operation(self):
        x = self.tile()
        if x.shape != (SIDE, SIDE):
            return self.view(x)
        texts = [f"{x.name} + 1.0", f"pypto.cumsum(pypto.clip({x.name}, -9, 9), -1)", f"{x.name} * -0.0"]
        others = [self.binary, self.binary, self.reduce, self.transpose, self.view, self.squared]
        return self.rng.choice([*others, *[lambda x: self.define(self.rng.choice(texts), x.shape, FP32)] * 2])(x)

    def squared(self, x):
        a, b = self.small(x), self.small(self.shaped(x.shape, FP32))
        return self.define(f"pypto.matmul({a.name}, {b.name}, {FP32})", x.shape, FP32)

    def statement(self):
        reads = [lambda: self.view(self.rng.choice(self.memories))] * 3
        flat = [*reads, *[self.operation, self.store] * 4, self.update, self.scalar]
        self.rng.choice(flat + ([self.loop, self.branch] if self.depth < 1 else []))()

    def snapshot(self):
        """A tile that needs no memory until its source is written, which may be on some paths only."""
        valid = self.rng.choice([SIDE, 5])
        self.emit(f"t = pypto.view(a, [{SIDE}, {SIDE}], [0, 0], valid_shape=[{valid}, {SIDE}])")
        narrowed = f"pypto.view(t + 1.0, t.shape, [1, 0], valid_shape=[3, {SIDE}])"
        self.emit(f"t, local = {self.rng.choice(['t', 't + 1.0', narrowed])}, pypto.full(t.shape, 2, {FP32})")
        whole = f"pypto.view(t, t.shape, [0, 0], valid_shape=[{SIDE}, {SIDE}])"
        for number in range(self.rng.randint(1, 2)):
            test = f"if table[{number}] > 5:"
            write, use = f"a[0:, :] = c[{number} : {number + 2}, :]", f"d[{number * SIDE} :, :] = {whole}"
            for header in self.rng.choice([[test], *[[test, "else:"]] * 2, ["for _ in pypto.loop(2):"], ["if True:"]]):
                self.open(header)
                for line in self.rng.choice([[write, use], [write, use], [use, write]]):
                    self.emit(line)
                self.depth -= 1
        if self.rng.random() < 0.4:
            self.emit(
                f"pypto.{self.rng.choice(['assemble', 'atomic_add'])}({whole}, [{self.rng.randint(0, 1)}, 0], local)"
            )
            self.emit("d[40:, :] = local")

    def slabs(self):
        """A local that is filled slab by slab."""
        size = [4 * 3, self.columns]
        first = self.rng.choice([f"full({size}, 0, {FP32})", f"full({size}, 1, {FP32})", f"tensor({size}, {FP32})"])
        self.emit(f"local = pypto.{first}")
        for number in range(3):
            valid = self.usually(4, 3, "table[3] % 5")
            slab = f"pypto.view(a, [4, {self.columns}], [{number * 5}, 0], valid_shape=[{valid}, {self.columns}])"
            depth, store = self.maybe_repeat_or_branch(0.1), self.usually("assemble", "atomic_add")
            self.emit(f"pypto.{store}({slab}, [{number * 4 + self.usually(0, 1, -4)}, 0], local)")
            self.depth = depth
        self.emit("d[0:, :] = local")

    def copies(self):
        """A cache that is handed on whole after each update."""
        i = self.repeat(self.rng.choice(["3", "table[1] % 3"]))
        lines = [f"a[{i} :, :] = c[{i} : {i} + 1, :] + 1.0", f"{self.usually('d', 'b')}[:] = a"]
        misses = [f"c[9 + {i} :, :] = d[{i} : {i} + 1, :]", f"a[20 + {i} :, :] = c[0:1, :]", "d[30:, :] = c[0:1, :]"]
        for line in lines + self.usually([], *([each] for each in misses)):
            depth = self.maybe_repeat_or_branch(0.2)
            self.emit(line)
            self.depth = depth

    def counting(self):
        """Scalars that loops and branches change or preserve, and some that grow too large to stay expressions."""
        self.emit("u, v, t = table[0], 1, c[0:2, :]")
        self.emit(f"local = pypto.full([2, {self.columns}], 1, {FP32})")
        steps = ["u = u + v", "v = table[u % 12]", "u, v = v, u", "v = 1", "table[v % 12] = u % 12", "u = u * 1"]
        steps += ["t = t + 1.0", "t = c[u % 9 : u % 9 + 2, :]", "local[:] = t", "local[1:, :] = t", "t = local * 2.0"]
        steps += [f"local[:] = pypto.view(t, [2, {self.columns}], [0, 0], valid_shape=[1, 5])", "u = table[v % 12]"]
        steps += ["for k in range(30): u = pypto.max((u * 3 + table[k % 12]) % 50, v - k)"]
        for number in range(self.rng.randint(3, 6)):
            depth = self.maybe_repeat_or_branch(0.6)
            for step in self.rng.choices(steps, k=self.rng.randint(1, 2)):
                self.emit(step)
            if self.lines[-2].lstrip().startswith("if") and self.rng.random() < 0.5:
                self.depth -= 1
                self.open("else:")
                self.emit(self.rng.choice(steps))
            if self.rng.random() < 0.5:
                value = self.rng.choice(["t", "local", "a[v % 9 : v % 9 + 1, :]"])
                self.emit(f"pypto.assemble({value}, [u % 8 + {number * 8}, 0], d)")
            self.depth = depth if self.depth > 1 or self.rng.random() < 0.7 else self.depth
        self.depth = 0
        self.emit("d[58:, :], table[10], table[11] = t, u, v")
        self.emit("d[60:, :] = pypto.view(local, local.shape, [0, 0], valid_shape=local.shape)")

    def joined(self):
        """A concat that is stored piece by piece, through some arithmetic."""
        rng, i = self.rng, self.repeat(2) if self.rng.random() < 0.5 else "0"
        axis, valid = rng.randint(0, 1), rng.choice([4, 4, f"table[{i}] % 5"])
        for name, corner in ("p", f"{i} * 8, 16"), ("q", f"{i} * 8, 0"):
            self.emit(f"{name} = pypto.view(a, [4, 16], [{corner}], valid_shape=[{valid}, 16])")
        self.emit(f"t = pypto.concat([p * -1.0, {self.usually('q', 'p', 'pypto.concat([q[:2], p[2:]], 0)')}], {axis})")
        other = self.usually("pypto.view(c, t.shape, [0, 0])", "t", f"pypto.concat([q, p], {axis})", "t[0:1, :]")
        self.emit(f"u = {rng.choice(['t', f't * {other} + 1.0', f'{other} - t'])}")
        if rng.random() < 0.4:
            self.emit("u = pypto.view(u, u.shape, [0, 0], valid_shape=[table[2] % 5, table[3] * 3])")
        row, store = rng.choice([f"{i} * 8", f"{i} * 8 + 1", "62", "-1"]), rng.choice(["assemble", "atomic_add"])
        self.emit(f"pypto.{store}(u, [{row}, {rng.choice([0, 0, 3])}], {rng.choice('abdd')})")
        if self.usually(False, True):
            self.emit("d[40:, 0:] = t")

    def reshaped(self):
        """Arithmetic on a reshape, which may be done in the shape of its source."""
        rng, width, i = self.rng, self.columns, self.repeat(2) if self.rng.random() < 0.5 else "0"
        valid = self.usually(4, 3, "table[2] % 5")
        self.emit(f"p = pypto.view(a, [4, {2 * width}], [{i} * 8, 0], valid_shape=[{valid}, {2 * width}]) + 1.0")
        valid = self.usually(f"8, {width}", f"7, {width}", f"8, {width - 1}")
        self.emit(f"t = pypto.reshape(p, [8, {width}], valid_shape=[{valid}])")
        self.emit(f"u = t * {rng.choice(['2.0', 'c[0:1, :]', 'c[0:8, 0:1]', 'd[0:8, :]', 'pypto.sum(t, 1, True)'])}")
        if rng.random() < 0.5:  # the leading axis keeps its place
            self.emit(f"heads = pypto.reshape({rng.choice('abdd')}, [{ROWS // 2}, 2, {width}], inplace=True)")
            self.emit(f"u = pypto.reshape(p, [4, 2, {width}], valid_shape=[table[3] % 5, 2, {width}]) * c[0:2, :]")
            self.emit(f"pypto.assemble(u, [{i} * 4 + {rng.choice([0, 1, 30])}, {self.usually(0, 1)}, 0], heads)")
        else:
            self.emit(f"local = pypto.full([{self.usually(8, 9)}, {width}], 2, {FP32})")
            self.emit("pypto.atomic_add(u, [0, 0], local)")
            self.emit(f"d[{i} * 9 :, :] = local")

    def pairs(self):
        """Rows of a few elements, whose columns may be written out so that the lanes go down the rows."""
        rng, width, rows = self.rng, self.rng.choice([2, 2, 3, 4]), self.rng.choice([9, 16, 21])
        dtype, live = rng.choice([FP32, FP32, "DT_BF16", "DT_INT32"]), rng.choice([rows, rows, "table[1] * 2"])
        count = self.columns * ROWS // width
        self.emit(f"xs, bs, ds = [pypto.reshape(each, [{count}, {width}], inplace=True) for each in (a, b, d)]")
        valid, top = self.usually(width, width - 1, "table[2] % 5"), rng.choice([0, 3, -2, count - 5])
        self.emit(f"t = pypto.view(xs, [{rows}, {width}], [{top}, 0], valid_shape=[{live}, {valid}])")
        self.emit(f"t = pypto.cast(t, {dtype})")
        places = f"pypto.cast(pypto.abs(c[0:{rows}, 0:{width}]), DT_INT32)"
        stacked = ", ".join(f"t[:, {n} : {n + 1}] * {n + 2} - t[:, 0:1]" for n in reversed(range(width)))
        usual = [f"pypto.concat([{stacked}], -1) + t", "t - pypto.amax(t, -1, True)", "t * pypto.sum(t, -1, True)"]
        misses = [f"pypto.gather(t + t * t, -1, {places})", "pypto.cumsum(t, -1)", "t - pypto.amin(t, 0, True)"]
        self.emit(f"u = pypto.cast({self.usually(rng.choice(usual), *misses)}, {FP32})")
        target = self.usually("ds", "xs", "bs")
        store = f"{rng.choice(['assemble', 'atomic_add'])}(u, [{rng.choice([top, top, 1])}, 0], {target})"
        by_rows = f"index_put_(ds, (pypto.reshape(({places})[:, 0:1], [{rows}]),), u, {rng.random() < 0.7})"
        self.emit(f"pypto.{self.usually(store, by_rows, by_rows, f'scatter_(ds, 1, {places}, u)')}")
        self.emit(f"c[40:48, {rng.randint(0, 1)}::2] = b[0:8, 0 : {self.columns // 2}]")

    def viewed(self):
        """Arithmetic between two transposes, or ahead of a split into groups, which may be done behind the view."""
        rng, valid = self.rng, self.usually("8, 32", "7, 32", "table[1] % 9, 32", "8, 19")
        self.emit(f"t = pypto.view(a, [8, 32], [{rng.choice([0, 60])}, 0], valid_shape=[{valid}])")
        if rng.random() < 0.5:
            other = self.usually(rng.choice(["2.0", "c[0:1, 0:8]", "c[0:32, 0:1]", "p"]), "c[0:32, 0:8]")
            self.emit("p = pypto.transpose(t, 0, 1)")
            self.emit(f"p = p * {other} + 1.0")
            self.emit(f"u = {self.usually('p.T', 'p.T + pypto.sum(p, 1, True).T', 'p[0:8, :].T')}")
        else:
            self.emit(f"p = t * {rng.choice(['2.0', 'pypto.sum(t, 1, True)', 'c[0:8, 0:1]'])} + 1.0")
            self.emit(f"g = pypto.reshape(p, [8, 2, 16], valid_shape=[{self.usually(8, 5, 'table[1] % 9')}, 2, 16])")
            self.emit("u = pypto.reshape(g - pypto.amax(g, -1, True), [16, 16])")
        self.emit(self.usually("pass", "a[0:, :] = c[0:4, :]"))
        self.emit(f"pypto.assemble(u, [0, 0], {rng.choice('dda')})")
        self.emit("flat = pypto.reshape(b, [b.shape[0] * b.shape[1]], inplace=True)")
        picked = "pypto.gather(t + 1.0, 1, pypto.cast(pypto.abs(c[0:8, 0:1]), DT_INT32))"
        self.emit(f"flat[3:] = pypto.sum({rng.choice(['t + 1.0', picked])}, -1) * 2.0")

    def indexed(self):
        """Rows stored a tile at a time, at places that the loop may have to compute and keep in scratch."""
        rng, step = self.rng, self.rng.choice([1, 2, 3])
        i = self.repeat(f"0, {rng.choice(['8', 'table[1] % 5 + 4'])}, {step}")
        places = rng.choice([f"table[{i} : {i} + {step}]", f"pypto.arange({step}) + {i} * 3"])
        places = rng.choice([places, places, f"({places}) * 2 + 1", f"pypto.cumsum(pypto.abs({places}), 0)"])
        valid = rng.choice(["", f", valid_shape=[(7 - {i}).min({step}), 1]"])
        self.emit(f"places = pypto.reshape({places}, [{step}, 1]{valid})")
        self.emit(f"tile = c[{i} : {i} + {step}] * 2.0")
        for cache in rng.sample("abd", rng.randint(1, 3)):
            self.emit(f"pypto.scatter_update({cache}, -2, places, tile + {rng.randint(0, 1)}.0)")

    def lopsided(self):
        """A tall matrix by a few vectors, which may be computed as its transpose."""
        rng, rows, depth = self.rng, self.rng.choice([24, 40, 61]), self.rng.choice([16, 29])
        columns, dtype = rng.choice([1, 1, 2, 5, 8]), rng.choice([FP32, FP32, "DT_BF16"])
        valid = f"{rng.choice([rows, 'table[1] * 5'])}, {self.usually(depth, depth - 3)}"
        self.emit(f"w = pypto.view(a, [{rows}, {depth}], [{self.usually(0, -2, 30)}, 0], valid_shape=[{valid}])")
        valid = f"{depth}, {self.usually(columns, 'table[2] % 3')}"
        self.emit(f"x = pypto.view(c, [{depth}, {columns}], [0, 1], valid_shape=[{valid}])")
        self.emit(f"w, x = pypto.cast({rng.choice(['w', 'w + 1.0'])}, {dtype}), pypto.cast(x, {dtype})")
        self.emit(f"y = pypto.matmul(w, {rng.choice(['x', 'x.T, b_trans=True'])}, out_dtype={FP32})")
        self.emit(f"pypto.assemble({rng.choice(['y', 'y - pypto.amax(y, -1, True)'])}, [1, 0], {rng.choice('ddab')})")

    def tall(self):
        """Reductions down the columns of a tile that is declared tall enough to be split."""
        rng, valid = self.rng, self.rng.choice([64, 70, "table[2] * 7", "table[2] * 7"])
        self.emit(f"t = pypto.view(a, [70, 2048], [{self.usually(0, -3, 5)}, 0], valid_shape=[{valid}, 2048]) - 1.0")
        for number in range(rng.randint(1, 3)):
            source = rng.choice(["t", "t * t", "t - r" if number else "t"])
            self.emit(f"r = pypto.clip(pypto.{rng.choice(['sum', 'amax', 'amin'])}({source}, 0, True), -999, 999)")
            self.emit(f"{self.usually('d', 'a', 'b')}[{number} :, 0:] = r")
        self.emit("d[8:, 0:] = t - r")
