"""Runs a grid on host memory: its blocks in a shuffled order, and the threads of each in lockstep."""

from __future__ import annotations

import ctypes
import functools
import itertools
import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tools.simulated_gpu import arithmetic, matrices
from tools.simulated_gpu.arithmetic import BITS, decoded, encoded
from tools.simulated_gpu.memory import ATOMIC, LOAD, AddressSpace, Clock, DeviceFaultError, Region
from tools.simulated_gpu.ptx import Function, Instruction, Module, Operand, UnsupportedError

# Shared and local memory lie where the host has none, so that a generic address needs no conversion.
_SHARED_START, _LOCAL_SPACING = 1 << 10, 1 << 18
_POISON = 0xDEADBEEF_DEADBEEF  # in a register that nothing has written
_COLLECTIVE = {"bar", "barrier", "shfl", "redux", "vote", "elect", "ldmatrix", "stmatrix", "mma", "wgmma"}
_COMBINERS = {"add": np.add, "min": np.minimum, "max": np.maximum, "exch": lambda _, new: new}
_COMBINERS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


class DeviceAssertionError(Exception):
    """A device-side assertion has failed. The argument is its message."""


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int


def run_grid(module: Module, grid: Grid, arguments: Sequence[bytes], regions: Sequence[Region]) -> None:
    tables = {name: np.frombuffer(data, np.uint8).copy() for name, data in module.tables.items()}
    symbols = {name: table.ctypes.data for name, table in tables.items()} | {"global_smem": _SHARED_START}
    regions = [*regions, *(Region(name, symbols[name], table, False) for name, table in tables.items())]
    parameters = [np.tile(np.frombuffer(each, np.uint8), (grid.threads, 1)) for each in arguments]
    clock = Clock()
    with np.errstate(all="ignore"):
        for number in random.Random(grid.blocks).sample(range(grid.blocks), grid.blocks):
            clock.block_began = clock.epoch = clock.epoch + 1
            try:
                Block(module, grid, number, symbols, regions, clock).run(parameters)
            except (DeviceFaultError, UnsupportedError) as error:
                raise type(error)(f"{module.entry.name}, line {clock.line}: {error}") from None


@functools.cache
def _literal(text: str, kind: str, threads: int) -> np.ndarray:
    if re.fullmatch(r"-?\d+\.\d*", text):
        return encoded(np.full(threads, float(text)), kind)
    value = int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.removesuffix("U"), 0)
    return np.full(threads, value % (1 << 64), np.uint64).astype(BITS[kind])


class _Pending:
    """The asynchronous operations of one kind. Each finishes at the last moment: when its group is waited for."""

    def __init__(self) -> None:
        self.groups: list[list[Callable[[], None]]] = [[]]

    def follow(self, instruction: Instruction) -> None:
        if "commit_group" in instruction.modifiers or "wait_all" in instruction.modifiers:
            self.groups.append([])
        if "wait_group" in instruction.modifiers or "wait_all" in instruction.modifiers:
            while len(self.groups) > 1 + int(instruction.operands[0] if instruction.operands else 0):
                for finish in self.groups.pop(0):
                    finish()


class Block:
    """One block. The method `_do_NAME` runs an instruction for the threads in `_active`, which is None for all."""

    def __init__(
        self, module: Module, grid: Grid, number: int, symbols: dict[str, int], regions: Sequence[Region], clock: Clock
    ) -> None:
        self._module, self._count, self._clock = module, grid.threads, clock
        self._threads = threads = np.arange(grid.threads)
        self._lanes, self._warps = threads % 32, 1 << threads // 32
        self._shared = Region("shared memory", _SHARED_START, np.full(grid.shared_bytes, 0xFF, np.uint8), True)
        regions = [*regions, self._shared]
        values = symbols | {"%tid.x": threads, "%laneid": self._lanes, "%warpid": threads // 32, "%ctaid.x": number}
        values |= {"%ntid.x": grid.threads, "%nctaid.x": grid.blocks}
        arrays = (each for function in module.functions.values() for each in function.local_arrays.items())
        for place, (name, size) in enumerate(arrays, 1):
            start, room = place * _LOCAL_SPACING, -(-size // 16) * 16
            regions.append(Region(name, start, np.full(room * grid.threads, 0xFF, np.uint8), True, is_private=True))
            values[name] = start + threads * room
        self._symbols = {name: np.full(grid.threads, value, np.uint64) for name, value in values.items()}
        self._memory, self._copies, self._products = AddressSpace(regions), _Pending(), _Pending()
        self._registers: dict[str, np.ndarray] = {}
        self._parameters: dict[str, np.ndarray] = {}  # each by thread and byte
        self._active: np.ndarray | None = None

    def run(self, parameters: Sequence[np.ndarray]) -> None:
        self._call(self._module.entry, parameters, None)
        for finish in itertools.chain(*self._products.groups):  # which nothing has waited for
            finish()

    def _call(self, function: Function, arguments: Sequence[np.ndarray], active: np.ndarray | None) -> list[np.ndarray]:
        caller = self._registers, self._parameters
        self._registers = dict(self._symbols)
        self._parameters = defaultdict(lambda: np.zeros((self._count, 32), np.uint8))
        self._parameters.update(zip(function.parameters, arguments, strict=True))
        self._run(function, active)
        results = [self._parameters[name] for name in function.results]
        self._registers, self._parameters = caller
        return results

    def _run(self, function: Function, entered: np.ndarray | None) -> None:
        """Runs a function. Of threads that have diverged the earliest go first, unless they must wait for others."""
        code, at, active, waiting = function.code, 0, entered, dict[int, np.ndarray]()
        while True:
            if waiting:
                waiting[at] = waiting.get(at, False) | active
                at = min(waiting, key=lambda x: (x == len(code), x < len(code) and code[x].opcode in _COLLECTIVE, x))
                active = waiting.pop(at)
                active = active if waiting else entered
            if at == len(code):
                return
            instruction, at, self._active = code[at], at + 1, active
            if instruction.guard:
                holds = self._bits(instruction.guard, "pred")
                holds = holds if active is None else holds & active
                if not (count := np.count_nonzero(holds)):
                    continue
                if count < (self._count if active is None else np.count_nonzero(active)):
                    self._active = holds
            if instruction.opcode not in ("bra", "ret"):
                self._execute(instruction)
                continue
            target = function.labels[instruction.operands[0]] if instruction.operands else len(code)
            if self._active is active:
                at = target
            else:
                waiting[target] = waiting.get(target, False) | self._active
                active = ~self._active if active is None else active & ~self._active

    def _execute(self, instruction: Instruction) -> None:
        self._clock.line, operands = instruction.line, instruction.operands

        def read(number: int, kind: str) -> np.ndarray:
            return decoded(self._bits(operands[number], kind), kind)

        try:
            if "cc" in instruction.modifiers or instruction.opcode in ("addc", "subc", "madc"):
                result, carry = arithmetic.with_carry(instruction, read, self._bits("carry", "pred"))
                self._write(operands[0], result)
                self._write("carry" if "cc" in instruction.modifiers else "_", carry)
            elif instruction.opcode in arithmetic.OPCODES:
                self._write(operands[0], arithmetic.compute(instruction, read))
            elif method := getattr(self, f"_do_{instruction.opcode}", None):
                method(instruction, *operands)
            else:
                raise UnsupportedError
        except (UnsupportedError, KeyError) as error:  # a table lacks the type or the form
            if instruction.opcode == "call" and isinstance(error, UnsupportedError):
                raise
            raise UnsupportedError(f"the simulator lacks `{instruction}` {error}".strip()) from error

    def _bits(self, operand: Operand, kind: str) -> np.ndarray:
        """Returns an operand as the unsigned integers of a type's width."""
        if (bits := self._registers.get(operand)) is not None:
            return bits.astype(BITS[kind], copy=False)
        if isinstance(operand, tuple):
            part = f"b{8 * BITS[kind].itemsize // len(operand)}"
            return np.stack([self._bits(each, part) for each in operand], 1).view(BITS[kind])[:, 0]
        if operand[0] == "!":
            return ~self._bits(operand[1:], kind)
        base, _, offset = operand.partition("+")
        if offset:
            return self._bits(base, kind) + _literal(offset, kind, self._count)
        if re.match(r"%\w+\.|%(clock|smid|lanemask)", operand):
            raise UnsupportedError(operand)
        return _literal(operand if operand[0] in "-0123456789" else str(_POISON), kind, self._count)

    def _write(self, target: Operand, bits: np.ndarray) -> None:
        if isinstance(target, tuple):
            parts = bits.view(f"u{bits.itemsize // len(target)}").reshape(self._count, -1)
            for name, part in zip(target, parts.T.copy(), strict=True):
                self._write(name, part)
        elif "|" in target:  # a comparison gives two predicates: a pair's, or its result and the opposite
            pair = (bits, ~bits) if len(bits) == self._count else (bits[0::2], bits[1::2])
            for name, part in zip(target.split("|"), pair, strict=True):
                self._write(name, part)
        elif self._active is None:
            self._registers[target] = bits
        else:
            old = self._registers.get(target, np.array(_POISON).astype(bits.dtype))
            self._registers[target] = np.where(self._active, bits, old)

    def _do_mov(self, instruction: Instruction, target: Operand, source: Operand) -> None:
        self._write(target, self._bits(source, instruction.types[0]))

    _do_cvta = _do_mov

    def _do_call(self, _: Instruction, *operands: Operand) -> None:
        *results, name, arguments = operands
        values = [self._parameters[each] for each in arguments]
        if name == "__assertfail":
            message = values[0][self._chosen][0, :8].view(np.uint64).item()
            raise DeviceAssertionError(ctypes.string_at(message).decode())
        returned = self._call(self._module.functions[name], values, self._active)
        self._parameters.update(zip(results[0] if results else (), returned, strict=True))

    # Memory

    @property
    def _chosen(self) -> np.ndarray | slice:
        return slice(None) if self._active is None else self._active

    def _addresses(self, operand: str, is_short: bool) -> np.ndarray:
        return self._bits(operand, "u32" if is_short else "u64").astype(np.int64)

    def _locate(self, instruction: Instruction, operand: str, size: int) -> tuple[Region, np.ndarray, np.ndarray]:
        """Returns the region that the active threads access, the places in it, and their warps."""
        is_shared = any(each.startswith("shared") for each in instruction.modifiers)
        addresses = self._addresses(operand, is_shared or "local" in instruction.modifiers)[self._chosen]
        region = self._shared if is_shared else self._memory.at(int(addresses[0]))
        return region, region.places(addresses, size), self._warps[self._chosen]

    def _parameter(self, operand: str, size: int) -> np.ndarray:
        name, _, offset = operand.partition("+")
        return self._parameters[name][:, int(offset or 0) : int(offset or 0) + size]

    def _do_ld(self, instruction: Instruction, target: Operand, address: str) -> None:
        kind, names = instruction.types[0], _listed(target)
        size = BITS[kind].itemsize * len(names)
        if instruction.modifiers[0].startswith("param"):
            data = self._parameter(address, size).copy()
        else:
            region, places, warps = self._locate(instruction, address, size)
            data = np.zeros((self._count, size), np.uint8)
            region.record(LOAD, places, warps, self._clock)
            data[self._chosen] = region.data[places]
        for name, bits in zip(names, data.view(BITS[kind]).T.copy(), strict=True):
            self._write(name, decoded(bits, kind).astype(np.uint64) if kind[0] == "s" else bits)

    def _do_st(self, instruction: Instruction, address: str, source: Operand) -> None:
        data = np.stack([self._bits(each, instruction.types[0]) for each in _listed(source)], 1).view(np.uint8)
        if instruction.modifiers[0].startswith("param"):
            self._parameter(address, data.shape[1])[self._chosen] = data[self._chosen]
        else:
            region, places, warps = self._locate(instruction, address, data.shape[1])
            region.store(places, warps, data[self._chosen], self._clock)

    def _do_atom(self, instruction: Instruction, target: Operand, address: str, source: Operand, *more: str) -> None:
        kind, combiners = instruction.types[0], _COMBINERS.keys() & instruction.modifiers
        if not combiners:
            raise UnsupportedError
        combine, bits = _COMBINERS[combiners.pop()], np.stack([self._bits(each, kind) for each in _listed(source)], 1)
        region, places, warps = self._locate(instruction, address, bits[0].nbytes)
        region.record(ATOMIC, places, warps, self._clock)
        flush = arithmetic.flushed if kind == "f32" and "noftz" not in instruction.modifiers else np.asarray
        old, threads = np.zeros_like(bits), self._threads[self._chosen]
        while len(threads):  # in each round, the first of the threads that have one place
            first = np.unique(places[:, 0], return_index=True)[1]
            old[threads[first]] = region.data[places[first]].view(bits.dtype)
            new = combine(*(flush(decoded(each[threads[first]], kind)) for each in (old, bits)))
            region.data[places[first]] = encoded(flush(new), kind).view(np.uint8)
            threads, places = np.delete(threads, first), np.delete(places, first, 0)
        for name, part in zip(_listed(target), old.T.copy(), strict=False):
            self._write(name, part)

    def _do_red(self, instruction: Instruction, address: str, source: Operand) -> None:
        self._do_atom(instruction, (), address, source)

    def _do_cp(self, instruction: Instruction, *operands: str) -> None:
        """`cp.async`. Its source must not change, and its target must not be touched, until it has finished."""
        instruction.require_only({"async", "ca", "cg", "shared", "global", "commit_group", "wait_group", "wait_all"})
        if "global" not in instruction.modifiers:
            self._copies.follow(instruction)
            return
        size, clock = int(operands[2], 0), self._clock
        _, targets, warps = self._locate(instruction, operands[0], size)
        counts, data = self._bits(operands[-1], "u32")[self._chosen], np.zeros(targets.shape, np.uint8)
        if not np.isin(counts, (0, size)).all():
            raise UnsupportedError
        if len(sources := self._addresses(operands[1], False)[self._chosen][counts > 0]):
            region = self._memory.at(int(sources[0]))
            data[counts > 0] = region.data[places := region.places(sources, size)]
            self._read_until_done(self._copies, region, places, warps[counts > 0])
        self._shared.begin_copy(targets, warps, clock)
        self._copies.groups[-1].append(lambda: self._shared.finish_copy(targets, warps, data, clock))

    def _read_until_done(self, pending: _Pending, region: Region, places: np.ndarray, warps: np.ndarray) -> None:
        before = region.data[places]

        def finish() -> None:
            region.record(LOAD, places, warps, self._clock)
            if (region.data[places] != before).any():
                raise DeviceFaultError(f"a race in {region.name}: it changed under an asynchronous read")

        finish()
        pending.groups[-1].append(finish)

    # Threads together

    def _do_bar(self, instruction: Instruction, *operands: str) -> None:
        instruction.require_only({"warp", "sync", "cta", "aligned"})
        if "warp" not in instruction.modifiers:
            if len(operands) > 1:
                raise UnsupportedError
            if self._active is not None:
                raise DeviceFaultError("a barrier that some threads do not reach")
            self._clock.epoch += 1

    _do_barrier = _do_bar

    def _do_fence(self, *_: object) -> None:
        pass

    def _do_shfl(self, instruction: Instruction, target: str, source: str, *controls: str) -> None:
        lane, (step, clamp) = self._lanes, (self._bits(each, "b32").astype(np.int64) for each in controls[:2])
        step, segment, mode = step & 31, clamp >> 8 & 31, instruction.modifiers[1]
        end = lane & segment | clamp & 31 & ~segment
        others = {"up": lane - step, "down": lane + step, "bfly": lane ^ step, "idx": lane & segment | step & ~segment}
        other = others[mode]
        is_inside, (name, _, flag) = other >= end if mode == "up" else other <= end, target.partition("|")
        self._write(name, self._bits(source, "b32")[self._threads + np.where(is_inside, other - lane, 0)])
        if flag:
            self._write(flag, is_inside)

    def _do_redux(self, instruction: Instruction, target: str, source: str, members: str) -> None:
        kind, combine = instruction.types[0], _COMBINERS[instruction.modifiers[1]]
        values = decoded(self._bits(source, kind), kind).reshape(-1, 32).repeat(32, 0)
        is_member = self._bits(members, "b32")[:, None] >> np.arange(32) & 1 == 1
        neutral = values[self._threads, self._lanes, None] if combine.identity in (None, -1) else 0
        self._write(target, encoded(combine.reduce(np.where(is_member, values, neutral), 1), kind))

    def _do_elect(self, _: Instruction, target: str, members: str) -> None:
        self._write(target.partition("|")[2], self._lanes == 0)

    def _matrix_places(self, instruction: Instruction, address: str, matrix: int) -> np.ndarray:
        instruction.require_only({"sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "shared", "shared::cta"})
        addresses = matrices.row_addresses(self._addresses(address, True), matrix)
        self._shared.places(addresses[::4], 16)  # rows are aligned
        return self._shared.places(addresses, 4)

    def _do_ldmatrix(self, instruction: Instruction, target: Operand, address: str) -> None:
        for matrix, places in enumerate([self._matrix_places(instruction, address, n) for n in range(len(target))]):
            self._shared.record(LOAD, places, self._warps, self._clock)
            bits = self._shared.data[places].view(np.uint32)[:, 0]
            self._write(target[matrix], matrices.transposed(bits) if "trans" in instruction.modifiers else bits)

    def _do_stmatrix(self, instruction: Instruction, address: str, source: Operand) -> None:
        for matrix, bits in enumerate(self._bits(name, "b32") for name in source):
            data = (matrices.transposed(bits) if "trans" in instruction.modifiers else bits)[:, None].view(np.uint8)
            places = self._matrix_places(instruction, address, matrix)
            self._shared.store(places[self._chosen], self._warps[self._chosen], data[self._chosen], self._clock)

    def _words(self, operand: Operand) -> list[np.ndarray]:
        return [self._bits(name, "b32") for name in operand]

    def _accumulate(
        self, instruction: Instruction, target: Operand, product: np.ndarray, addend: Operand, adds: np.ndarray | bool
    ) -> None:
        if (kind := instruction.types[0]) not in ("f32", "s32"):
            raise UnsupportedError
        total = matrices.in_registers(product) + np.where(adds, decoded(np.stack(self._words(addend)), kind), 0)
        total = np.clip(total, -(2**31), 2**31 - 1) if "satfinite" in instruction.modifiers else total
        for name, bits in zip(target, encoded(total.astype(np.int64) if kind == "s32" else total, kind), strict=True):
            self._write(name, bits)

    def _do_mma(self, instruction: Instruction, target: Operand, a: Operand, b: Operand, addend: Operand) -> None:
        left = matrices.left_operand(self._words(a), instruction.types[1])
        product = left @ matrices.right_operand(self._words(b), instruction.types[2])
        self._accumulate(instruction, target, product, addend, True)

    def _do_wgmma(self, instruction: Instruction, *operands: Operand) -> None:
        """Each four warps multiply 64 rows. They read shared memory until they are waited for."""
        if "mma_async" not in instruction.modifiers:
            self._products.follow(instruction)
            return
        (target, a, b, adds), (_, a_kind, b_kind) = operands[:4], instruction.types
        columns, depth = map(int, re.search(r"m64n(\d+)k(\d+)", str(instruction)).groups())
        *_, a_turned, b_turned = False, False, *(int(each) == 1 for each in operands[6:])
        if any(int(scale) != 1 for scale in operands[4:6]):
            raise UnsupportedError

        def fetched(descriptor: str, rows: int, kind: str, is_transposed: bool) -> np.ndarray:
            size, found = BITS[kind].itemsize, []
            for group, bits in enumerate(self._bits(descriptor, "b64")[::128].tolist()):
                places = self._shared.places(matrices.described(bits, rows, depth, size, is_transposed).ravel(), size)
                self._read_until_done(self._products, self._shared, places, np.full(len(places), 15 << 4 * group))
                found.append(decoded(self._shared.data[places].view(BITS[kind]), kind).reshape(rows, depth))
            return np.stack(found).astype(np.float64)

        is_held = isinstance(a, tuple)
        left = matrices.left_operand(self._words(a), a_kind) if is_held else fetched(a, 64, a_kind, a_turned)
        product = left.reshape(-1, 64, depth) @ fetched(b, columns, b_kind, b_turned).swapaxes(1, 2)
        self._accumulate(instruction, target, product.reshape(-1, 16, columns), target, self._bits(adds, "pred"))


def _listed(operand: Operand) -> tuple[str, ...]:
    return operand if isinstance(operand, tuple) else (operand,)
