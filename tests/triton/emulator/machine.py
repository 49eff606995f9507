"""Running PTX on the host's memory, with the threads of many programs in step.

It fails on a misaligned access, and on a store to what another warp loads or stores between the
same two barriers. Fresh registers and shared memory hold NaN.
"""

import ctypes
from typing import NamedTuple

import numpy as np

from .arithmetic import compute, pack
from .ptx import TYPES

WARP = 32
STACK_BYTES = 256  # For each thread.
MOST_THREADS = 1 << 15  # In step. The arrays of more would outgrow the processor's cache.

_TOGETHER = ("bar", "barrier", "shfl", "redux", "ldmatrix", "stmatrix")


def launch(kernel, programs, threads, shared_bytes, parameters):
    together = MOST_THREADS // threads
    with np.errstate(all="ignore"):
        for first in range(0, programs, together):
            numbers = range(first, min(first + together, programs))
            Machine(numbers, programs, threads, shared_bytes, parameters).run(kernel)


class Access(NamedTuple):
    """What the active threads of one instruction touch in global memory."""

    addresses: np.ndarray
    size: int
    warps: np.ndarray
    low: int
    high: int

    def meets(self, low, high):
        return self.low < high and low < self.high


def check_races(loads, stores):
    """No byte that one warp stores may be touched by another, with no barrier between the two."""
    stores = sorted(stores, key=lambda store: store.low)
    while stores:
        # Stores that interleave are to one array, and get one map of who wrote where.
        together, high = [], stores[0].high
        while stores and stores[0].low <= high:
            together.append(stores.pop(0))
            high = max(high, together[-1].high)
        low = together[0].low
        accesses = together + [load for load in loads if load.meets(low, high)]
        low, high = min(each.low for each in accesses), max(each.high for each in accesses)
        unit = min(each.size for each in accesses)
        writers = np.zeros((high - low) // unit, np.uint16)  # A warp's number plus 1.
        places = [
            ((each.addresses - low) // unit)[:, None] + np.arange(each.size // unit)
            for each in accesses
        ]
        for store, place in zip(together, places, strict=False):
            writers[place] = store.warps[:, None] + 1
        for access, place in zip(accesses, places, strict=True):
            found = writers[place]
            assert ((found == 0) | (found == access.warps[:, None] + 1)).all(), "warps race"


class Machine:
    """A register is an array with an unsigned integer or a predicate for each thread."""

    def __init__(self, numbers, programs, threads, shared_bytes, parameters):
        self.parameters, self.size = parameters, len(numbers) * threads
        self.ids = np.arange(self.size, dtype=np.uint32)
        self.lanes, self.warps = self.ids % WARP, (self.ids // WARP).astype(np.uint16)
        self.registers = {
            "%tid.x": self.ids % threads,
            "%laneid": self.lanes,
            "%ctaid.x": self.ids // threads + numbers.start,
            "%nctaid.x": np.full_like(self.ids, programs),
            "global_smem": np.zeros_like(self.ids),
        }
        room = (shared_bytes // 16 + 1) * 16
        self.shared_bytes, self.shared = shared_bytes, np.full(len(numbers) * room, 0xFF, np.uint8)
        self.shared_starts = (self.ids // threads).astype(np.int64) * room
        self.loads, self.stores = [], []  # Since the last barrier.
        self.constants = {}
        self.active = None  # The threads that run the present instruction, unless all do.

    def run(self, kernel):
        """Threads that branch apart take turns, and meet again before they work together."""
        ready, blocked = {0: np.ones(self.size, bool)}, {}  # The threads at each instruction.
        while ready or blocked:
            queue = ready or blocked
            start = place = min(queue)
            running = queue.pop(place)
            everyone = running.all()
            while True:
                guard, name, modifiers, operands = kernel.code[place]
                is_released = queue is blocked and place == start
                if name in _TOGETHER and not (everyone or is_released):
                    _join(blocked, place, running)
                    break
                active = running & self.get(guard, "pred") if guard else running
                place += 1
                if name in ("bra", "ret"):
                    _join(ready, place, running & ~active)
                    if name == "bra":
                        _join(ready, kernel.labels[operands[0]], active)
                    break
                if (everyone and not guard) or active.all():
                    self.active = None
                    self.execute(name, modifiers, operands)
                elif active.any():
                    self.active = active
                    self.execute(name, modifiers, operands)
                if place in ready:
                    _join(ready, place, running)
                    break
        check_races(self.loads, self.stores)

    def execute(self, name, modifiers, operands):
        if method := getattr(self, "_" + name, None):
            method(modifiers, *operands)
        elif name == "setp" and "|" in operands[0]:  # It compares a pair of halves.
            assert modifiers[-1].endswith("x2"), "a second predicate would be the complement"
            pairs = compute(name, modifiers, self.get, operands[1:]).view(bool).reshape(-1, 2)
            for register, holds in zip(operands[0].split("|"), pairs.T, strict=True):
                self.put(register, holds.copy())
        else:
            self.put(operands[0], compute(name, modifiers, self.get, operands[1:]))

    def get(self, operand, kind):
        found = self.registers.get(operand)
        if found is not None:
            return _as_type(found, kind)
        if operand.startswith("!"):
            return ~self.get(operand[1:], kind)
        if (operand, kind) not in self.constants:
            bits = np.full(1, _bits_of(operand, kind) % 2**64, np.uint64)
            self.constants[operand, kind] = _as_type(bits, kind).repeat(self.size)
        return self.constants[operand, kind]

    def put(self, register, value):
        is_predicate = value.dtype == bool
        if not is_predicate:
            value = value.view(f"u{value.itemsize}")
        if self.active is not None:
            old = self.get(register, "pred" if is_predicate else f"b{8 * value.itemsize}")
            value = np.where(self.active, value, old)
        self.registers[register] = value

    @property
    def chosen(self):
        """An index for the active threads."""
        return slice(None) if self.active is None else self.active

    def addresses(self, operand, kind, size, chosen):
        base, _, offset = operand.partition("+")
        found = (self.get(base.strip(), kind).astype(np.int64) + int(offset or 0))[chosen]
        assert not (found & (size - 1)).any(), f"an access of {size} bytes is misaligned"
        return found

    def in_shared(self, operand, size, chosen):
        """The memory, and the chosen threads' offsets into it."""
        offsets = self.addresses(operand, "s32", size, chosen)
        assert 0 <= offsets.min() <= offsets.max() <= self.shared_bytes - size, "outside shared"
        return self.shared, offsets + self.shared_starts[chosen]

    def in_global(self, operand, size, chosen, is_store=False):
        addresses = self.addresses(operand, "s64", size, chosen)
        low, high = int(addresses.min()), int(addresses.max()) + size
        access = Access(addresses, size, self.warps[chosen], low, high)
        (self.stores if is_store else self.loads).append(access)
        memory = np.frombuffer((ctypes.c_char * (high - low)).from_address(low), np.uint8)
        return memory, addresses - low

    def elements(self, modifiers, operand, count, is_store):
        """The memory as elements of the instruction's type, and each active thread's first."""
        width = TYPES[modifiers[-1]].itemsize
        if not any(each.startswith("shared") for each in modifiers):  # Global, or a stack.
            memory, offsets = self.in_global(operand, width * count, self.chosen, is_store)
        else:
            memory, offsets = self.in_shared(operand, width * count, self.chosen)
        return memory.view(f"u{width}"), offsets // width

    # The instructions that do more than compute a value, each under its name.

    def _bar(self, modifiers, *operands):
        if "warp" not in modifiers:
            check_races(self.loads, self.stores)
            self.loads, self.stores = [], []

    _barrier = _bar

    def _cvta(self, modifiers, target, source):
        """The address of each thread's stack, where LLVM sometimes packs a mask's bytes."""
        assert modifiers[0] == "local", "only a stack's address is emulated"
        self.stacks = np.full((self.size, STACK_BYTES), 0xFF, np.uint8)
        self.put(target, self.ids.astype(np.uint64) * STACK_BYTES + self.stacks.ctypes.data)

    def _ld(self, modifiers, targets, address):
        dtype, targets = TYPES[modifiers[-1]], _as_list(targets)
        if modifiers[0].startswith("param"):
            bits = np.full(self.size, self.parameters[address] % 2**64, np.uint64)
            self.put(targets[0], bits.astype(f"u{dtype.itemsize}"))
            return
        memory, firsts = self.elements(modifiers, address, len(targets), is_store=False)
        for k, target in enumerate(targets):
            value = np.zeros(self.size, memory.dtype)
            value[self.chosen] = memory[firsts + k]
            # The register may be wider, and a signed value is extended to fill it.
            self.put(target, value.view(dtype).astype(np.int64) if dtype.kind == "i" else value)

    def _st(self, modifiers, address, sources):
        sources = _as_list(sources)
        memory, firsts = self.elements(modifiers, address, len(sources), is_store=True)
        for k, source in enumerate(sources):
            memory[firsts + k] = self.get(source, f"b{8 * memory.itemsize}")[self.chosen]

    def _cp(self, modifiers, *operands):
        """An asynchronous copy to shared memory. It finishes at once, so waiting does nothing."""
        if "global" not in modifiers:
            return
        target, source, size = operands[0], operands[1], int(operands[2], 0)
        span = np.arange(size)
        self.shared[self.in_shared(target, size, self.chosen)[1][:, None] + span] = 0
        reading = self.get(operands[-1], "u32") > 0
        if self.active is not None:
            reading &= self.active
        if reading.any():
            memory, offsets = self.in_global(source, size, reading)
            places = self.in_shared(target, size, reading)[1]
            self.shared[places[:, None] + span] = memory[offsets[:, None] + span]

    def _ldmatrix(self, modifiers, targets, address):
        for k, target in enumerate(targets):
            halves = [self.shared.view(np.uint16)[i] for i in self.matrix(modifiers, address, k)]
            self.put(target, pack(halves))

    def _stmatrix(self, modifiers, address, sources):
        for k, source in enumerate(sources):
            halves = self.get(source, "b32").view(np.uint16).reshape(-1, 2).T
            for places, half in zip(self.matrix(modifiers, address, k), halves, strict=True):
                self.shared.view(np.uint16)[places[self.chosen]] = half[self.chosen]

    def matrix(self, modifiers, address, k):
        """Where each thread's two halves of the k-th matrix of 8 x 8 lie in shared memory."""
        rows = (self.addresses(address, "s32", 1, slice(None)) + self.shared_starts) // 2
        for half in (0, 1):
            row, column = self.lanes // 4, self.lanes % 4 * 2 + half
            if "trans" in modifiers:
                row, column = column, row
            yield rows[self.ids - self.lanes + 8 * k + row] + column

    def _mov(self, modifiers, target, source):
        kind = modifiers[-1]
        size = TYPES[kind].itemsize
        if isinstance(source, list):
            self.put(
                target, pack([self.get(each, f"b{8 * size // len(source)}") for each in source])
            )
        elif isinstance(target, list):
            parts = self.get(source, kind).view(f"u{size // len(target)}").reshape(self.size, -1)
            for each, part in zip(target, parts.T, strict=True):
                self.put(each, part.copy())
        else:
            self.put(target, self.get(source, kind))

    def _shfl(self, modifiers, target, source, lane, *masks):
        lane = self.get(lane, "u32") % WARP
        others = {"bfly": self.ids ^ lane, "idx": self.ids - self.lanes + lane}[modifiers[1]]
        self.put(target.split("|")[0], self.get(source, "b32")[others])

    def _redux(self, modifiers, target, source, members):
        assert (self.get(members, "s32") == -1).all(), "only whole warps are emulated"
        function = {"add": np.add, "max": np.maximum, "min": np.minimum}[modifiers[1]]
        values = self.get(source, modifiers[-1]).reshape(-1, WARP)
        self.put(target, function.reduce(values, 1, values.dtype).repeat(WARP))


def _bits_of(operand, kind):
    """Those of a literal, or of a register that nothing has written."""
    if operand[:2] in ("0f", "0d"):
        return int(operand[2:], 16)
    if operand[0].isdigit() or operand[0] == "-":
        return int(operand.rstrip("U"), 0)
    return 0 if kind == "pred" else -1


def _as_type(bits, kind):
    dtype = TYPES[kind]
    if kind == "pred":
        return bits.astype(bool, copy=False)
    if bits.itemsize != dtype.itemsize:
        bits = bits.astype(f"u{dtype.itemsize}")
    return bits.view(dtype)


def _join(queue, place, threads):
    if threads.any():
        queue[place] = queue.get(place, False) | threads


def _as_list(operand):
    return operand if isinstance(operand, list) else [operand]
