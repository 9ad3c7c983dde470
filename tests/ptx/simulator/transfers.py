"""Instructions that move data between threads and memories, and those that order such moves."""

import numpy as np

from .numbers import BITS, decode
from .threads import WARP, executes


def _memory(threads, instruction):
    for name, memory in threads.spaces.items():
        if name in instruction.modifiers:
            return memory
    raise NotImplementedError("a memory other than global and shared")


def _vector(operand):
    return operand if isinstance(operand, list) else [operand]


def finished_groups(groups, instruction):
    """Takes the operations that `wait_group N` waits for: all but the N last committed groups."""
    while len(groups) - 1 > int(instruction.operands[0]):
        yield from groups.pop(0)


@executes("ld")
def load(threads, instruction):
    (kind,), (registers, address) = instruction.types, instruction.operands[:2]
    registers, active = _vector(registers), threads.active
    bits = np.zeros((threads.count, len(registers)), BITS[kind])
    if "param" in instruction.modifiers:
        bits[:] = np.frombuffer(threads.arguments[address[0]], bits.dtype, 1, address[1])
    else:
        memory = _memory(threads, instruction)
        index = memory.span(threads.address(address)[active], bits[0].nbytes)
        bits[active] = memory.read(index, threads.warp[active, None]).view(bits.dtype)
    for register, column in zip(registers, bits.T, strict=True):
        threads.set_bits(register, decode(column, kind) if kind[0] == "s" else column)


@executes("st")
def store(threads, instruction):
    (kind,), (address, registers) = instruction.types, instruction.operands[:2]
    memory, active = _memory(threads, instruction), threads.active
    data = np.stack([threads.bits(register, kind) for register in _vector(registers)], 1).view("u1")
    index = memory.span(threads.address(address)[active], data.shape[1])
    memory.write(index, threads.warp[active, None], data[active])


@executes("cp")
def copy_asynchronously(threads, instruction):
    """The bytes are copied at once, but may not be touched until the wait, when they count as
    written."""
    shared, action = threads.shared, instruction.modifiers[1]
    if action == "commit_group":
        threads.copies.append([])
    elif action == "wait_group":
        for index, warp in finished_groups(threads.copies, instruction):
            shared.arriving[index] = False
            shared.check(index, warp, writing=True)
    elif action in ("ca", "cg"):
        target, source, size, *wanted = instruction.operands
        size, memory, active = int(size, 0), threads.spaces["global"], threads.active
        wanted = threads.get(wanted[0], "u32") if wanted else np.full(threads.count, size)
        reading = active & (wanted > 0)  # the others fill their bytes with zeros
        if (wanted[reading] != size).any():
            raise NotImplementedError("a copy that is cut short")
        data = np.zeros((threads.count, size), "u1")
        index = memory.span(threads.address(source)[reading], size)
        data[reading] = memory.read(index, threads.warp[reading, None])
        index, warp = shared.span(threads.address(target)[active], size), threads.warp[active, None]
        shared.write(index, warp, data[active])
        shared.arriving[index] = True
        threads.copies[-1].append((index, warp))
    else:
        raise NotImplementedError(f"cp.async.{action}")


@executes("ldmatrix", "stmatrix")
def move_matrices(threads, instruction):
    """Register q of a warp is an 8×8 matrix of 16-bit elements, two in each lane, row by row.

    Lanes 8q to 8q + 7 give the addresses of its rows in shared memory.
    """
    loading = instruction.opcode == "ldmatrix"
    registers, address = instruction.operands[:: 1 if loading else -1]
    registers, warps = _vector(registers), threads.count // WARP
    rows = threads.address(address).reshape(warps, WARP)[:, : 8 * len(registers)]
    index = threads.shared.span(rows.ravel(), 16).reshape(warps, len(registers), 8, 8, 2)
    if "trans" in instruction.modifiers:
        index = index.swapaxes(2, 3)
    index = index.swapaxes(0, 1).reshape(len(registers), threads.count, 4)
    warp = threads.warp[:, None]
    if loading:
        for register, data in zip(registers, threads.shared.read(index, warp), strict=True):
            threads.set_bits(register, np.ascontiguousarray(data).view("u4")[:, 0])
    else:
        data = np.stack([threads.bits(register, "b32") for register in registers])
        threads.shared.write(index, warp, data[..., None].view("u1"))


@executes("shfl")
def shuffle(threads, instruction):
    result, source, operand, clamp, _ = instruction.operands
    mode, lane, operand = instruction.modifiers[1], threads.lane, threads.get(operand, "s32") % WARP
    if int(clamp, 0) != (0 if mode == "up" else WARP - 1):
        raise NotImplementedError("a shuffle within part of a warp")
    other = {"idx": operand, "bfly": lane ^ operand, "up": lane - operand, "down": lane + operand}
    other = np.where((other[mode] >= 0) & (other[mode] < WARP), other[mode], lane)
    threads.set_bits(result, threads.bits(source, "b32")[threads.warp * WARP + other])


@executes("redux")
def reduce_warp(threads, instruction):
    functions = {"add": np.add, "min": np.minimum, "max": np.maximum}
    functions |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    (kind,), (result, source, members) = instruction.types, instruction.operands
    if (threads.get(members, "s32") != -1).any():
        raise NotImplementedError("a reduction over part of a warp")
    values = threads.get(source, kind).reshape(-1, WARP)
    threads.set(result, functions[instruction.modifiers[1]].reduce(values, 1).repeat(WARP), kind)


@executes("bar", "barrier")
def barrier(threads, instruction):
    if "warp" in instruction.modifiers:
        return  # a warp's own accesses always count as ordered
    if len(instruction.operands) > 1:
        raise NotImplementedError("a barrier for some of the warps")
    for memory in threads.spaces.values():
        memory.barrier()


@executes("fence")
def fence(threads, instruction):
    """Every write is seen at once here, so a missing fence goes unnoticed."""


@executes("griddepcontrol")
def wait_for_the_launch_ahead(threads, instruction):
    """Launches run one after another here."""
