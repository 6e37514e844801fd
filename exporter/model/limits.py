"""Size limits for checkpoints. Each is several times what YOLOv5x6 with its optimizer state needs."""

import pickletools
from typing import Any

MAX_BYTES = 4 << 30
"""Applies to the file and to its uncompressed content."""
MAX_PICKLE_BYTES = 64 << 20
MAX_VALUES, MAX_DEPTH = 2_000_000, 100
"""Apply to the pickle. A shared object is counted once per reference."""
MAX_LAYERS, MAX_WEIGHTS = 20_000, 1 << 30
MAX_SETTINGS = {"scale_factor": 8, "gain": 8, "stride": 256, "kernel_size": 64, "padding": 64, "dilation": 64, "n": 64}

_MUTATING_OPCODES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
_CALL_OPCODES = {"REDUCE", "NEWOBJ", "NEWOBJ_EX", "BINPERSID"}
_Value = list[Any] | None
"""The values in a container, or None for anything else."""


class LimitExceededError(Exception):
    """A checkpoint exceeds a limit. Raised before the memory or time is consumed."""


def check_structure(pickled: bytes) -> None:
    """Check `MAX_VALUES` and `MAX_DEPTH` by simulating the opcodes, without constructing any object.

    A few hundred bytes can nest deep enough to crash the interpreter, or repeat a part so often that hashing or
    printing it never ends. A call's arguments are measured separately, because no allowed function retains them.
    """
    stack: list[_Value] = []
    marks: list[int] = []
    memo: dict[Any, _Value] = {}
    containers = []
    record_ids: set[int] = set()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(pickled)):
        name = opcode.name
        if count > MAX_VALUES:
            raise LimitExceededError(f"it holds more than {MAX_VALUES:,} values")
        if name.endswith(("PUT", "MEMOIZE")):
            if argument is not None and argument > count:
                raise ValueError(f"memo index {argument} is out of range")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if argument is None else memo[argument])
        elif name == "MARK":
            marks.append(len(stack))
        elif not opcode.stack_before and not name.startswith("EMPTY"):
            stack += [None] * len(opcode.stack_after)
        else:
            mutates_target = name in _MUTATING_OPCODES
            uses_mark = pickletools.markobject in opcode.stack_before
            start = marks.pop() if uses_mark else len(stack) - len(opcode.stack_before) + mutates_target
            if start < (marks[-1] if marks else 0):
                raise ValueError(f"opcode {name} lacks its operands")
            operands = stack[start:]
            del stack[start:]
            if name == "BUILD" and id(stack[-1]) in record_ids and operands[0]:
                # DetectMultiBackend stores itself as an attribute. Records hash and print without their attributes.
                operands[0][:] = [item for item in operands[0] if item is not stack[-1]]
            if mutates_target:
                stack[-1].extend(operands)  # type: ignore[union-attr]
            elif opcode.stack_after:
                containers.append([] if name in _CALL_OPCODES else operands)
                stack.append(containers[-1])
                if name == "NEWOBJ":
                    record_ids.add(id(stack[-1]))
    sizes: dict[int, tuple[int, int]] = {}
    for container in containers:
        _measure_container(container, sizes, 0)


def _measure_container(container: list[Any], sizes: dict[int, tuple[int, int]], parent_depth: int) -> tuple[int, int]:
    """Return the value count and depth of `container`. A container that contains itself exceeds `MAX_DEPTH`."""
    if id(container) not in sizes and parent_depth <= MAX_DEPTH:
        child_sizes = [_measure_container(child, sizes, parent_depth + 1) for child in container if child]
        sizes[id(container)] = (
            len(container) + sum(count for count, _ in child_sizes),
            1 + max((depth for _, depth in child_sizes), default=0),
        )
    count, depth = sizes.get(id(container), (0, 1))
    if parent_depth + depth > MAX_DEPTH:
        raise LimitExceededError(f"it is nested more than {MAX_DEPTH} deep")
    if count > MAX_VALUES:
        raise LimitExceededError(f"it holds more than {MAX_VALUES:,} values")
    return count, depth
