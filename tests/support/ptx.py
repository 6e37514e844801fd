"""Executes the shipped PTX on the CPU, all of a block's threads in step. A simulation: it says nothing about a GPU.

It knows only the instructions that our kernels compile to. Beyond their results it checks what a GPU would punish at
random: an access outside an allocation, and one warp reading what another writes with no barrier between.
"""

import ctypes
import operator
import re
from functools import cache

import numpy as np

_BASE = 4096
HOST = np.frombuffer((ctypes.c_uint8 * (2**48 - _BASE)).from_address(_BASE), np.uint8)
"""This process's address space, less `_BASE`."""
_TYPES = {
    f"{kind}{bits}": np.dtype(f"{code}{bits // 8}")
    for kind, code in (("b", "u"), ("u", "u"), ("s", "i"), ("f", "f"))
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("f", 8)
} | {"pred": np.dtype(bool)}
_SIMPLE = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.true_divide,
    "max": np.fmax,
    "min": np.fmin,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "abs": np.abs,
    "mov": lambda value: value,
    "mad": lambda a, b, c: a * b + c,
    "bfe": lambda value, start, length: (value >> start) & ((1 << length) - 1),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {
    "ne": lambda a, b: (a < b) | (a > b),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


def get_host_bytes(address, size):
    return HOST[address - _BASE : address - _BASE + size]


class Program:
    def __init__(self, text):
        head, body = re.search(r"\.entry (.*?)\n\{(.*)\}", text, re.S).groups()
        self.entry = head.partition("(")[0]
        self.parameters = {name: int(bits) // 8 for bits, name in re.findall(r"\.param \.u(\d+).* (\w+_\d+)", head)}
        self.threads = int(re.search(r"\.reqntid (\d+)", head)[1])
        self.labels, self.code = {}, []
        for line in map(str.strip, body.splitlines()):
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.code)
            elif line and not line.startswith(".reg"):
                guard, opcode, operands = re.fullmatch(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*);", line).groups()
                operands = [item.replace(" ", "") for item in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", operands)]
                self.code.append((guard, opcode.replace("::cta", "").split("."), operands))

    def run(self, grid, shared_bytes, arguments, allocations):
        """`arguments` holds each parameter's bytes, and `allocations` the size at each address that may be used."""
        blocks = np.indices(grid).reshape(3, -1)
        apart = self.labels or shared_bytes
        with np.errstate(all="ignore"):
            for group in np.split(blocks, blocks.shape[1] if apart else 1, axis=1):
                _ThreadGroup(self, group, shared_bytes, arguments, allocations).run()


@cache
def _parse_literal(text, dtype):
    value = int(text[2:], 16) if text[:2] in ("0f", "0d") else 0 if text == "global_smem" else int(text, 0)
    return np.array([value != 0]) if dtype.kind == "b" else np.array([value % 2**64], "u8").view(dtype)[:1]


class _ThreadGroup:
    def __init__(self, program, blocks, shared_bytes, arguments, allocations):
        self.program, self.count = program, blocks.shape[1] * program.threads
        self.index = np.arange(self.count, dtype=np.uint32)
        self.registers = {"%tid.x": self.index % np.uint32(program.threads)}
        for axis, values in zip("xyz", blocks.astype(np.uint32), strict=True):
            self.registers[f"%ctaid.{axis}"] = values.repeat(program.threads)
        self.arguments = dict(zip(program.parameters, arguments, strict=True))
        self.shared = np.full(shared_bytes, 0xFF, np.uint8)
        spans = sorted([(0, 0), *allocations.items(), (self.shared.ctypes.data, shared_bytes)])
        self.starts, self.ends = np.array([(start, start + size) for start, size in spans]).T
        self.accesses = {"ld": [], "st": []}

    def run(self):
        position = 0
        while True:
            guard, (op, *words), operands = self.program.code[position]
            position += 1
            mask = guard and self.get(guard.lstrip("!"), _TYPES["pred"]) ^ guard.startswith("!")
            if op == "bra":
                assert guard is None or mask.all() or not mask.any(), "threads diverge"
                position = self.program.labels[operands[0]] if guard is None or mask.all() else position
            elif op in ("bar", "ret"):
                self.barrier()
                if op == "ret":
                    return
            elif op in ("ld", "st") and words[0] != "param":
                self.access(op, words, operands, np.ones(1, bool) if guard is None else mask)
            else:
                assert guard is None
                self.compute(op, words, *operands)

    def get(self, operand, dtype):
        return self.registers[operand].view(dtype) if operand[0] == "%" else _parse_literal(operand, dtype)

    def per_thread(self, values):
        return values if len(values) == self.count else values.repeat(self.count)

    def compute(self, op, words, target, *sources):
        dtype, u32 = _TYPES[words[-1]], _TYPES["u32"]
        if op == "ld":
            value = np.frombuffer(self.arguments[sources[0][1:-1]], dtype)
            value = value.astype(np.int64) if target.startswith("%rd") and dtype.itemsize < 8 else value
        elif target[0] == "{":
            halves = self.get(sources[0], dtype).view(u32).reshape(-1, 2).T.copy()
            self.registers.update(zip(target[1:-1].split(","), halves, strict=True))
            return
        elif op == "cvt":
            value = self.get(sources[0], dtype)
            value = {"rmi": np.floor, "rzi": np.trunc}.get(words[0], np.asarray)(value).astype(_TYPES[words[-2]])
        elif op == "setp":
            value = _COMPARISONS[words[0]](*(self.get(item, dtype) for item in sources))
        elif op == "selp":
            value = np.where(self.get(sources[2], _TYPES["pred"]), *(self.get(item, dtype) for item in sources[:2]))
        elif op in ("shl", "shr"):
            shift = np.left_shift if op == "shl" else np.right_shift
            value = shift(self.get(sources[0], dtype), self.get(sources[1], u32).astype(dtype))
        elif op == "shfl":
            step, index = int(sources[1]), self.index
            assert sources[2:] == ({"bfly": "31", "up": "0"}[words[1]], "-1")
            source = index ^ step if words[1] == "bfly" else np.where(index % 32 >= step, index - step, index)
            value = self.per_thread(self.get(sources[0], dtype))[source]
        elif "wide" in words:
            wide = np.dtype(f"{dtype.kind}8")
            value = self.get(sources[0], dtype).astype(wide) * self.get(sources[1], dtype).astype(wide)
            value = value + self.get(sources[2], wide) if op == "mad" else value
        else:
            assert set(words[:-1]) <= {"rn", "lo"}, words
            value = _SIMPLE[op](*(self.get(item, dtype) for item in sources))
            assert value.dtype == dtype, (op, words)
        self.registers[target] = value

    def access(self, op, words, operands, mask):
        names, place = operands if op == "ld" else operands[::-1]
        base, _, offset = place[1:-1].partition("+")
        dtype, names = _TYPES[words[-1]], names.strip("{}").split(",")
        threads = np.flatnonzero(self.per_thread(mask))
        if not len(threads):
            return
        shared = words[0] == "shared"
        address = self.per_thread(self.get(base, _TYPES["s32" if shared else "s64"]))[threads].astype(np.int64)
        address += int(offset or 0) + shared * self.shared.ctypes.data
        size = dtype.itemsize * len(names)
        inside = address + size <= self.ends[np.searchsorted(self.starts, address, "right") - 1]
        assert inside.all(), f"{op}.{words[0]} outside any allocation"
        assert not (address % size).any(), f"misaligned {op}"
        memory = HOST.view(dtype)
        for number, name in enumerate(names):
            cells = (address - _BASE) // dtype.itemsize + number
            if self.program.labels:
                self.accesses[op].append((address + number * dtype.itemsize) << 8 | threads // 32)
            if op == "st":
                memory[cells] = self.per_thread(self.get(name, dtype))[threads]
            else:
                held = _TYPES["u16"] if dtype.itemsize == 1 else dtype
                value = self.per_thread(self.registers.get(name, np.zeros(1, held)).view(held)).copy()
                value[threads] = memory[cells]
                self.registers[name] = value

    def barrier(self):
        if all(self.accesses.values()):
            loads, stores = (np.concatenate(item) for item in self.accesses.values())
            assert np.isin(loads[np.isin(loads >> 8, stores >> 8)], stores).all(), "warps race"
        self.accesses = {"ld": [], "st": []}
