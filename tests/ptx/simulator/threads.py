"""The threads of one program: their registers, and the loop that steps them through the code."""

import numpy as np

from .memory import Hazard, Shared
from .numbers import BITS, decode, encode, literal

WARP = 32
HANDLERS = {}
# Every thread must take part in these, so threads that a branch has parted meet again here.
COLLECTIVE = {"bar", "barrier", "shfl", "redux", "vote", "ldmatrix", "stmatrix", "mma", "wgmma"}
# These would change a result, and no handler looks for them.
UNKNOWN_MODIFIERS = {"rz", "rm", "rp", "sat", "satfinite", "cc", "xorsign", "bulk", "sp"}


def executes(*opcodes):
    """Registers `handler(threads, instruction)` for these opcodes."""

    def register(handler):
        HANDLERS.update(dict.fromkeys(opcodes, handler))
        return handler

    return register


class Threads:
    """A register is an array with one element for each thread."""

    def __init__(self, kernel, arguments, memory, count, shared_bytes, place, grid):
        self.kernel, self.arguments, self.count = kernel, arguments, count
        self.spaces = {"global": memory, "shared": Shared(shared_bytes)}
        self.shared = self.spaces["shared"]
        thread = np.arange(count)
        self.lane, self.warp = thread % WARP, thread // WARP
        self.everyone = self.active = np.ones(count, bool)
        # Groups of unfinished asynchronous operations, oldest first. The last is still open.
        self.copies, self.products = [[]], [[]]
        special = {"%tid.x": thread, "%laneid": self.lane, "%ntid.x": count, "global_smem": 0}
        for axis, index, size in zip("xyz", place, grid, strict=True):
            special |= {f"%ctaid.{axis}": index, f"%nctaid.{axis}": size}
        self.registers = {name: np.full(count, value, "u4") for name, value in special.items()}

    def bits(self, operand, kind):
        found = self.registers.get(operand)
        if found is not None:
            return found.astype(BITS[kind], copy=False)
        if operand[0] == "!":
            return ~self.bits(operand[1:], kind)
        if operand in self.kernel.registers:
            operand = "-1"  # never written: NaN, and a bad address
        elif operand[0] not in "-0123456789":
            raise NotImplementedError(f"the operand {operand}")
        return np.full(self.count, literal(operand, kind))

    def get(self, operand, kind):
        return decode(self.bits(operand, kind), kind)

    def set_bits(self, register, bits):
        """A narrower signed value is extended by its sign."""
        if register == "_":
            return
        kind = self.kernel.registers[register]
        bits = bits.astype(BITS[kind], copy=False)
        if self.active is not self.everyone:
            bits = np.where(self.active, bits, self.bits(register, kind))
        self.registers[register] = bits

    def set(self, register, values, kind):
        bits = encode(values, kind)
        extends = kind[0] == "s" and not kind.endswith("x2")
        self.set_bits(register, decode(bits, kind) if extends else bits)

    def address(self, operand):
        base, offset = operand
        wide = self.kernel.registers.get(base, "b32").endswith("64")
        return self.get(base, "s64" if wide else "s32").astype("i8") + offset

    def run(self):
        """Threads at the same place form a group, and the earliest group that can go on does."""
        code, groups = self.kernel.code, {0: self.everyone}
        while groups:
            free = [place for place in groups if code[place].opcode not in COLLECTIVE]
            at = min(free or groups)
            try:
                moves = self._step(at, groups.pop(at))
            except (Hazard, NotImplementedError) as error:
                where = f"{self.kernel.name}, {code[at].source}: {code[at].text[:120]}"
                raise type(error)(f"{error} ({where})") from None
            for place, group in moves:
                group = group | groups[place] if place in groups else group
                groups[place] = self.everyone if group is self.everyone or group.all() else group

    def _step(self, at, group):
        """Executes one instruction, and says where the threads of `group` go next."""
        instruction = self.kernel.code[at]
        opcode, guard = instruction.opcode, instruction.guard
        self.active = group if guard is None else group & self.bits(guard, "pred")
        if opcode in ("bra", "ret", "exit"):
            moves = [(at + 1, group & ~self.active)]
            if opcode == "bra":
                moves.append((self.kernel.labels[instruction.operands[0]], self.active))
            return [(place, threads) for place, threads in moves if threads.any()]
        if opcode not in HANDLERS or not UNKNOWN_MODIFIERS.isdisjoint(instruction.modifiers):
            raise NotImplementedError("an instruction that the simulator lacks")
        if opcode in COLLECTIVE and group is not self.everyone:
            raise Hazard("only some threads reach an instruction that needs them all")
        HANDLERS[opcode](self, instruction)
        return [(at + 1, group)]
