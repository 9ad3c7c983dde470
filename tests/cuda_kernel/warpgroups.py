"""Runs NVRTC's PTX on the simulator of tests/ptx, whose threads all keep in step.

Here each warpgroup goes its own way until it has to wait, and then another takes over. If none can,
the kernel hangs. A bulk copy counts as arriving until a thread has waited for it, so a missing wait
or a slot that is refilled early is a hazard too. Other races between warpgroups show only as wrong
results, under one of the orders in which they can be tried.
"""

import functools
import re
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from tests.ptx.simulator import Hazard
from tests.ptx.simulator.memory import Global, Shared
from tests.ptx.simulator.numbers import BITS, decode
from tests.ptx.simulator.parser import parse
from tests.ptx.simulator.tensor_cores import WARPGROUP
from tests.ptx.simulator.threads import COLLECTIVE, HANDLERS, Threads


class MustWait(Exception):
    """The instruction has done nothing, and is tried again later."""


@dataclass
class Barrier:
    arrivals: int
    arrived: int = 0
    phase: int = 0
    expected_bytes: int = 0
    copies: list = field(default_factory=list)

    def settle(self):
        if self.arrived > self.arrivals:
            raise Hazard("too many arrivals at a barrier")
        if self.arrived == self.arrivals and self.expected_bytes == 0:
            self.arrived, self.phase = 0, self.phase + 1


class HostMemory(Global):
    """Addressed by the tensors' own pointers."""

    def address(self, tensor):
        return tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.element_size()

    def _locate(self, addresses):
        places = np.full_like(addresses, -1)
        for (pointer, region), host in zip(self.regions.items(), self.hosts, strict=True):
            inside = (addresses >= pointer) & (addresses < pointer + len(host))
            places[inside] = self.starts[region] + pointer % 64 + addresses[inside] - pointer
        if (places < 0).any():
            raise Hazard("out of bounds in global memory")
        return places


class Warpgroup(Threads):
    def __init__(self, program, index):
        super().__init__(program.kernel, {}, program.memory, WARPGROUP, 0, *program.place)
        self.program, self.index = program, index
        self.spaces["shared"] = self.shared = program.shared
        self.registers["%tid.x"] += index * WARPGROUP
        self.registers["%ntid.x"][:] = program.threads
        for symbol in ("shared", f"{self.kernel.name}_param_0"):
            self.registers[symbol] = np.zeros(WARPGROUP, "u8")
        self.groups, self.meetings = {0: self.everyone}, Counter()

    def advance(self):
        """Runs until it ends or must wait. Returns whether it got any further."""
        code, groups, moved = self.kernel.code, self.groups, False
        while groups:
            at = min([place for place in groups if code[place].opcode not in COLLECTIVE] or groups)
            try:
                moves = self._step(at, groups[at])
            except MustWait:
                break
            except (Hazard, NotImplementedError) as error:
                raise type(error)(f"{error} ({code[at].text[:120]})") from None
            del groups[at]
            moved = True
            for place, group in moves:
                group = group | groups[place] if place in groups else group
                groups[place] = self.everyone if group is self.everyone or group.all() else group
        return moved

    def _step(self, at, group):
        instruction = self.kernel.code[at]
        for memory in self.spaces.values():
            memory.barrier()  # its search for races between warps knows only whole barriers
        handler = getattr(self, f"_{instruction.opcode}", None)
        if handler is None:
            return super()._step(at, group)
        if instruction.opcode in COLLECTIVE and group is not self.everyone:
            raise Hazard("only some threads reach an instruction that needs them all")
        guard = instruction.guard
        self.active = group if guard is None else group & self.bits(guard, "pred")
        handler(instruction)
        return [(at + 1, group)]

    def _one(self, values):
        """The value that all active threads share."""
        (value,) = set(values[self.active].tolist())
        return value

    def _setmaxnreg(self, instruction):
        pass

    def _cvta(self, instruction):
        HANDLERS["mov"](self, instruction)

    def _ld(self, instruction):
        if "param" not in instruction.modifiers:
            return HANDLERS["ld"](self, instruction)
        (kind,), (registers, address) = instruction.types, instruction.operands
        words = np.frombuffer(self.program.parameter, BITS[kind])
        first = np.where(self.active, self.address(address), 0) // words.itemsize
        for i, register in enumerate(registers if isinstance(registers, list) else [registers]):
            bits = words[first + i]
            self.set_bits(register, decode(bits, kind) if kind[0] == "s" else bits)

    def _shfl(self, instruction):
        result, source, lane, clamp, members = instruction.operands
        operands = (
            result.split("|")[0],
            source,
            lane,
            str(self._one(self.get(clamp, "s32"))),
            members,
        )
        HANDLERS["shfl"](self, replace(instruction, operands=operands))

    def _atom(self, instruction):
        assert instruction.modifiers == ("shared", "inc", "u32")
        result, address, last = instruction.operands
        words, before = self.shared.bytes.view("u4"), np.zeros(WARPGROUP, "u4")
        for thread in np.flatnonzero(self.active):
            word = self.address(address)[thread] // 4
            before[thread] = words[word]
            words[word] = 0 if words[word] >= int(last) else words[word] + 1
        self.set_bits(result, before)

    def _bar(self, instruction):
        if "warp" in instruction.modifiers:
            return
        name, *threads = instruction.operands
        needed = int(threads[0] if threads else self.program.threads) // WARPGROUP
        present = self.program.meetings.setdefault((name, self.meetings[name]), set())
        if self.index not in present:
            present.add(self.index)
            self.program.arrivals += 1
        if len(present) < needed:
            raise MustWait
        self.meetings[name] += 1

    def _mbarrier(self, instruction):
        action, operands, barriers = (
            instruction.modifiers[0],
            instruction.operands,
            self.program.barriers,
        )
        if not self.active.any():
            return
        if action == "init":
            arrivals = self._one(self.get(operands[1], "u32"))
            barriers[self._one(self.address(operands[0]))] = Barrier(arrivals)
            return
        barrier = barriers[self._one(self.address(operands[1]))]
        if action == "arrive":
            if "expect_tx" in instruction.modifiers:
                barrier.expected_bytes += int(self.get(operands[2], "u32")[self.active].sum())
            barrier.arrived += int(self.active.sum())
            barrier.settle()
        else:
            assert instruction.modifiers[:2] == ("try_wait", "parity")
            if barrier.phase % 2 == self._one(self.get(operands[2], "u32")):
                raise MustWait
            while barrier.copies:
                self.shared.arriving[barrier.copies.pop()] = False
            self.set_bits(operands[0], self.everyone)

    def _cp(self, instruction):
        assert instruction.modifiers[:2] == ("async", "bulk")
        target, source, size, barrier = instruction.operands
        memory = self.spaces["global"]
        for thread in np.flatnonzero(self.active):
            count = int(self.get(size, "u32")[thread])
            if count % 16:
                raise Hazard("a bulk copy that isn't whole pieces of 16 bytes")
            pieces = np.arange(0, count, 16)
            data = memory.read(memory.span(self.address(source)[thread] + pieces, 16), 0)
            index = self.shared.span(self.address(target)[thread] + pieces, 16)
            self.shared.write(index, 0, data)
            self.shared.arriving[index] = True
            done = self.program.barriers[int(self.address(barrier)[thread])]
            done.copies.append(index)
            done.expected_bytes -= count
            done.settle()


class Program:
    def __init__(self, kernel, parameter, memory, threads, shared_bytes, index, programs):
        self.kernel, self.parameter, self.memory, self.threads = kernel, parameter, memory, threads
        self.shared, self.place = Shared(shared_bytes), ((index, 0, 0), (programs, 1, 1))
        self.barriers, self.meetings, self.arrivals = {}, {}, 0

    def run(self, order):
        running = [Warpgroup(self, i) for i in order if i < self.threads // WARPGROUP]
        while running:
            arrivals = self.arrivals
            if not any(warpgroup.advance() for warpgroup in running) and arrivals == self.arrivals:
                waits = [w.kernel.code[min(w.groups)].text for w in running]
                raise Hazard(f"the kernel hangs, at {waits}")
            running = [warpgroup for warpgroup in running if warpgroup.groups]
        if self.shared.arriving.any():
            raise Hazard("the program ends while a bulk copy is still arriving")


@functools.cache
def _kernel(ptx, name):
    text = re.search(rf"\.entry {name}\(.*?\n}}\n", ptx, re.DOTALL)[0]
    return parse(text)


def simulate(ptx, name, parameter, tensors, programs, threads, shared_bytes, order=(0, 1, 2)):
    """One launch. Of the warpgroups that can run, the first in `order` does."""
    memory = HostMemory(tensors)
    with np.errstate(all="ignore"):
        for memory.program in range(programs):
            sizes = threads, shared_bytes, memory.program, programs
            Program(_kernel(ptx, name), parameter, memory, *sizes).run(order)
    memory.copy_back()
