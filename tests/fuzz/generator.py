"""Random whole kernels, as source text. Values stay small whole numbers, so every order of summation is exact."""

import math
from typing import NamedTuple

SIZES = [1, 2, 3, 4, 5, 8, 16, 17, 32, 40, 64, 70]
DTYPES = ["DT_FP32", "DT_FP32", "DT_BF16", "DT_INT32", "DT_INT8", "DT_FP16"]
TABLE = 12


class Array(NamedTuple):
    name: str
    shape: tuple
    dtype: str


class Generator:
    COLUMNS = ("STATIC", "STATIC", "DYNAMIC")

    def __init__(self, rng):
        self.rng, self.lines, self.depth, self.count = rng, [], 0, 0
        shape, dtype = (rng.choice([8, 33, 64, 130]), rng.choice([4, 16, 40, 64, 300])), rng.choice(DTYPES)
        self.parameters = [Array(name, shape, dtype) for name in "ab"]
        self.parameters += [
            Array(name, (rng.choice([16, 100]), rng.choice(SIZES)), rng.choice(DTYPES)) for name in "cd"
        ]
        self.dynamic = {each.name: rng.choice(["STATIC", "DYNAMIC"]) for each in self.parameters}
        self.memories, self.tiles, self.indices, self.scalars = list(self.parameters), [], [], []

    def body(self):
        for _ in range(self.rng.randint(2, 6)):
            self.statement()
        self.store_some()

    def source(self):
        self.body()
        columns = self.rng.choice(self.COLUMNS)
        signature = ", ".join(
            f"{x.name}: Tensor[[{self.dynamic[x.name]}, {columns}], {x.dtype}]" for x in self.parameters
        )
        return "\n".join([f"def kernel({signature}, table: Tensor[[], DT_INT32]):", *self.lines, ""])

    def emit(self, text):
        self.lines.append("    " * (self.depth + 1) + text)

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def define(self, text, shape, dtype):
        tile = Array(self.name("t"), tuple(shape), dtype)
        self.emit(f"{tile.name} = {text}")
        self.tiles.append(tile)
        return tile

    def offset(self, size):
        rng = self.rng
        choices = ["0", "0", "0", str(rng.randint(-2, 9))]
        for index in self.indices:
            choices += [f"{index} * {size}"] * 3 + [index, f"table[{index}] * {size}", f"table[{index}]"]
        return rng.choice(choices + self.scalars[-2:])

    def corner(self, shape):
        rest = (self.offset(size) if self.rng.random() < 0.3 else "0" for size in shape[1:])
        return f"[{', '.join([self.offset(shape[0]), *rest])}]"

    def valid(self, shape):
        def extent(size):
            return self.rng.choice([size, size, self.rng.randint(0, size), f"{size} - ({self.offset(1)})"])

        return f"[{', '.join(str(extent(size)) for size in shape)}]"

    def view(self, source, shape=None):
        shape = shape or [self.rng.choice([size, self.rng.choice(SIZES)]) for size in source.shape]
        valid = f", valid_shape={self.valid(shape)}" if self.rng.random() < 0.25 else ""
        return self.define(
            f"pypto.view({source.name}, {list(shape)}, {self.corner(shape)}{valid})", shape, source.dtype
        )

    def tile(self):
        if not self.tiles or self.rng.random() < 0.2:
            return self.view(self.rng.choice(self.memories))
        return self.rng.choice(self.tiles[-3:] if self.rng.random() < 0.7 else self.tiles)

    def cast(self, tile, dtype):
        if tile.dtype == dtype:
            return tile
        return self.define(f"pypto.cast({tile.name}, {dtype}, satmode=pypto.SaturationMode.ON)", tile.shape, dtype)

    def small(self, tile):
        return self.define(f"pypto.clip({tile.name}, -9, 9)", tile.shape, tile.dtype)

    def shaped(self, shape, dtype):
        """A tile of this type, from what there is if possible."""
        shape = tuple(shape)
        if (fitting := [x for x in self.tiles if x.shape == shape]) and self.rng.random() < 0.7:
            return self.cast(self.rng.choice(fitting), dtype)
        flat = self.view(self.rng.choice(self.memories), [math.prod(shape[:-1]), shape[-1]])
        return self.cast(flat if len(shape) == 2 else self.reshaped(flat, shape), dtype)

    def reshaped(self, tile, shape):
        valid = f", valid_shape={self.valid(shape)}" if self.rng.random() < 0.3 else ""
        return self.define(f"pypto.reshape({tile.name}, {list(shape)}{valid})", shape, tile.dtype)

    def element(self, tile):
        return f"pypto.clip({tile.name}, -9, 9)[{', '.join(self.offset(1) for _ in tile.shape)}]"

    def operand(self, tile):
        """A small run-time scalar that suits the tile's dtype."""
        whole = f"(({self.offset(1)}) % 5)"
        halves = [] if "INT" in tile.dtype else [f"({whole} * 1.5 // 1)"]
        return self.rng.choice([whole, "(a.shape[0] % 7)", self.element(tile), *halves])

    def binary(self, x):
        other = self.shaped([1 if self.rng.random() < 0.25 else size for size in x.shape], x.dtype)
        a, b = self.rng.sample([whole := self.small(x).name, self.small(other).name], 2)
        forms = [
            f"{a} + {b}",
            f"{a} - {b}",
            f"{a} * {b}",
            f"pypto.maximum({a}, {b})",
            f"pypto.where({a} > {b}, {b}, {a})",
            f"{whole} {self.rng.choice('+*')} {self.operand(other)}",
        ]
        return self.define(self.rng.choice(forms), x.shape, x.dtype)

    def reduce(self, x):
        axis, name = self.rng.choice([-1, -1, self.rng.randrange(len(x.shape))]), self.rng.choice(["sum", "amax"])
        shape = list(x.shape)
        shape[axis] = 1
        reduced = self.define(f"pypto.{name}({self.small(x).name}, {axis}, keepdim=True)", shape, x.dtype)
        return self.define(f"{x.name} - {reduced.name}", x.shape, x.dtype) if self.rng.random() < 0.5 else reduced

    def transpose(self, x):
        order = self.rng.sample(range(len(x.shape)), len(x.shape))
        return self.define(f"pypto.permute({x.name}, {order})", [x.shape[axis] for axis in order], x.dtype)

    def reshape(self, x):
        count = math.prod(x.shape)
        last = self.rng.choice([size for size in (*SIZES, x.shape[-1]) if count % size == 0])
        middle = [2] if count // last % 2 == 0 and self.rng.random() < 0.4 else []
        return self.reshaped(x, [count // last // math.prod(middle), *middle, last])

    def concat(self, x):
        axis, shape = self.rng.choice([0, -1]), list(x.shape)
        shape[axis] = self.rng.choice(SIZES[:7])
        other = self.shaped(shape, x.dtype)
        shape[axis] += x.shape[axis]
        return self.define(f"pypto.concat([{x.name}, {other.name}], {axis})", shape, x.dtype)

    def matmul(self, x):
        x = self.small(self.cast(x, "DT_INT8") if x.dtype == "DT_INT32" else x) if self.rng.random() < 0.7 else x
        if x.dtype != "DT_INT8" and f"{x.name} = pypto.clip" not in self.lines[-1]:
            x = self.small(self.cast(x, "DT_FP32"))
        a_trans, b_trans, n = self.rng.random() < 0.2, self.rng.random() < 0.5, self.rng.choice([*SIZES, 300])
        m, k = reversed(x.shape[-2:]) if a_trans else x.shape[-2:]
        batch = [self.rng.choice([1, size]) for size in x.shape[:-2]]
        other = self.shaped([*batch, *((n, k) if b_trans else (k, n))], x.dtype)
        other = other if x.dtype == "DT_INT8" else self.small(other)
        dtype = "DT_INT32" if x.dtype == "DT_INT8" else "DT_FP32"
        text = f"pypto.matmul({x.name}, {other.name}, {dtype}, a_trans={a_trans}, b_trans={b_trans})"
        return self.define(text, [*x.shape[:-2], m, n], dtype)

    def along_rows(self, x):
        if self.rng.random() < 0.3:
            return self.define(f"pypto.cumsum({self.small(self.cast(x, 'DT_FP32')).name}, -1)", x.shape, "DT_FP32")
        k, part = self.rng.randint(1, x.shape[-1]), self.rng.randint(0, 1)
        return self.define(f"pypto.topk({x.name}, {k})[{part}]", [*x.shape[:-1], k], [x.dtype, "DT_INT32"][part])

    def gather(self, _):
        source, count = self.rng.choice(self.memories), self.rng.choice(SIZES[:5])
        whole = self.view(source, source.shape)
        rows = f"pypto.view(table, [{count}], [{self.offset(count)}])"
        return self.define(f"pypto.index_select({whole.name}, 0, {rows})", [count, source.shape[1]], source.dtype)

    def operation(self):
        x = self.tile()
        if math.prod(x.shape) > 20000:
            return self.view(x, [min(size, 17) for size in x.shape])
        usual = [self.binary] * 4 + [self.reduce, self.matmul] * 2
        rare = [self.view, self.transpose, self.reshape, self.concat, self.along_rows, self.gather]
        return self.rng.choice(usual + rare)(x)

    def store(self, tile=None):
        target, tile = self.rng.choice(self.memories), tile or self.tile()
        if len(tile.shape) != 2:
            tile = self.reshaped(tile, [math.prod(tile.shape[:-1]), tile.shape[-1]])
        tile = self.cast(tile, target.dtype)
        if self.rng.random() < 0.15:
            self.emit(f"pypto.atomic_add({self.small(tile).name}, {self.corner(tile.shape)}, {target.name})")
        else:
            self.emit(f"pypto.assemble({tile.name}, {self.corner(tile.shape)}, {target.name})")

    def store_some(self):
        self.store(self.tiles[-1] if self.tiles else None)
        if self.rng.random() < 0.4:
            self.store()

    def scatter(self):
        target, count = self.rng.choice(self.memories), self.rng.choice(SIZES[:4])
        if target.name in self.dynamic:
            target = self.alias(target)
        rows = self.small(self.shaped([count, target.shape[1]], target.dtype))
        index = f"pypto.view(table, [{count}], [{self.offset(count)}])"
        self.emit(f"pypto.index_put_({target.name}, ({index},), {rows.name}, accumulate=True)")

    def update(self):
        old = self.tile()
        new = self.binary(old) if self.rng.random() < 0.7 else self.shaped(old.shape, old.dtype)
        self.emit(f"{old.name}{self.rng.choice(['[:]', '[:]', ''])} = {new.name}")
        self.emit(f"pypto.neg({old.name})")  # a write into a view is refused unless something reads it

    def alias(self, source):
        rows, columns = source.shape
        shape = self.rng.choice([(rows, columns), (rows // 2, columns * 2), (rows // 2, columns)])
        alias = Array(self.name("m"), (max(shape[0], 1), shape[1]), source.dtype)
        self.emit(f"{alias.name} = pypto.reshape({source.name}, {list(alias.shape)}, inplace=True)")
        return alias

    def memory(self):
        if self.rng.random() < 0.3:
            self.memories.append(self.alias(self.rng.choice(self.memories)))
            return
        local = Array(self.name("m"), (self.rng.choice(SIZES), self.rng.choice(SIZES)), self.rng.choice(DTYPES))
        rows = f"{local.shape[0]}{self.rng.choice(['', '', ' + table[0]'])}"
        self.emit(f"{local.name} = pypto.tensor([{rows}, {local.shape[1]}], {local.dtype})")
        self.memories += [local, local]

    def mosaic(self):
        """A local that is filled slab by slab."""
        slab = self.view(self.rng.choice(self.memories), self.rng.choices(SIZES, k=2))
        axis, count = self.rng.randint(0, 1), self.rng.randint(2, 3)
        shape = tuple(size * (count if number == axis else 1) for number, size in enumerate(slab.shape))
        local = Array(self.name("m"), shape, slab.dtype)
        self.emit(f"{local.name} = pypto.full({list(shape)}, {self.rng.choice([0, 0, 1])}, {slab.dtype})")
        self.memories.append(local)
        for number in range(count):
            corner = [number * size * (each == axis) for each, size in enumerate(slab.shape)]
            self.emit(f"pypto.assemble({self.shaped(slab.shape, slab.dtype).name}, {corner}, {local.name})")
        self.view(local, shape)

    def scalar(self):
        if self.scalars and self.rng.random() < 0.5:
            self.emit(f"{self.rng.choice(self.scalars)} += {self.rng.choice(['1', '2', self.offset(1)])}")
        elif self.rng.random() < 0.3:
            self.emit(f"table[{self.offset(1)}] = pypto.min({self.offset(1)}, 6)")
        else:
            self.emit(f"{(name := self.name('s'))} = {self.offset(2)}")
            self.scalars.append(name)

    def block(self, index=None):
        saved = [list(each) for each in (self.memories, self.tiles, self.indices, self.scalars)]
        self.depth += 1
        self.indices += [index] if index else []
        if index and self.depth < 3 and self.rng.random() < 0.3:
            self.loop()
        else:
            for _ in range(self.rng.randint(1, 4)):
                self.statement()
            self.rng.choice([self.store_some, self.store_some, self.update])()
        self.depth -= 1
        self.memories, self.tiles, self.indices, self.scalars = saved

    def loop(self):
        index = self.name("i")
        trips = self.rng.choice(
            ["1", "2", "3", "5", "table[1]", "a.shape[0] // 16", *(f"table[{x}]" for x in self.indices)]
        )
        self.emit(f"for {index} in pypto.loop(pypto.min({trips}, 6)):")
        self.block(index)

    def repeat(self):
        count = self.name("w")
        self.emit(f"{count} = 0")
        self.emit(f"while {count} < pypto.min(table[{self.offset(1)}], 3):")
        self.emit(f"    {count} += 1")
        self.block()

    def jump(self):
        self.emit(f"if {self.condition()}: {self.rng.choice(['break', 'break', 'continue', 'continue', 'return'])}")

    def condition(self):
        tests = [
            f"table[{self.offset(1)}] > 2",
            *(f"{self.element(tile)} > 0.5" for tile in self.tiles[-1:]),
            *(f"pypto.is_loop_{end}({x})" for x in self.indices for end in ("begin", "end")),
        ]
        return self.rng.choice(tests)

    def branch(self):
        self.emit(f"if {self.condition()}:")
        self.block()
        if self.rng.random() < 0.6:
            self.emit("else:")
            self.block()

    def statement(self):
        flat = (
            [self.operation] * 7 + [self.store, self.update] * 2 + [self.memory, self.scalar, self.scatter, self.mosaic]
        )
        flat += [self.jump] * 2 if self.indices else []
        nested = [self.loop] * 3 + [self.branch] + [self.repeat] * (self.rng.random() < 0.4)
        self.rng.choice(flat + (nested if self.depth < 3 else []))()
