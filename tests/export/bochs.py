"""Run a program that is linked with `bare.c` on Bochs, which has AVX-512 where QEMU has not.

python bochs.py PROGRAM
"""

import ctypes
import mmap
import os
import struct
import sys
from pathlib import Path

import bochscpu
import bochscpu.cpu
import bochscpu.memory

PAGE, MEMORY, STACK = 1 << 12, 1 << 29, 0x1000000  # The heap lies above the stack.
LOADED = 1


def load(memory, image):
    """Copy an ELF file's segments to their addresses, and return its entry point."""
    entry, table = struct.unpack_from("2Q", image, 24)
    size, count = struct.unpack_from("2H", image, 54)
    for at in range(table, table + size * count, size):
        kind, _, offset, address, _, length = struct.unpack_from("2I4Q", image, at)
        if kind == LOADED:
            memory[address : address + length] = image[offset : offset + length]
    return entry


def start(memory, entry):
    """Long mode, with each address mapped to itself by pages of 2 MB."""
    struct.pack_into("Q", memory, PAGE, 2 * PAGE | 3)
    struct.pack_into("Q", memory, 2 * PAGE, 3 * PAGE | 3)
    struct.pack_into("512Q", memory, 3 * PAGE, *(page << 21 | 0x83 for page in range(512)))
    state = bochscpu.State()
    bochscpu.cpu.set_long_mode(state)
    state.cr4 |= 0x40600  # With xcr0, this switches on every vector register.
    state.xcr0, state.mxcsr, state.mxcsr_mask = 0xE7, 0x1F80, 0xFFFF
    state.cr3, state.rip, state.rsp, state.rflags = PAGE, entry, STACK - 8, 2
    for name, selector, attributes in ("cs", 8, 0x209B), ("ss", 16, 0xC093), ("ds", 16, 0xC093):
        segment = bochscpu.Segment()
        segment.present, segment.selector = True, selector
        segment.limit, segment.attr = 0xFFFFFFFF, attributes
        setattr(state, name, segment)
    return state


def main():
    memory = mmap.mmap(-1, MEMORY)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def transfer(session, *_):
        span = memoryview(memory)[session.cpu.rdi :][: session.cpu.rsi]
        if session.cpu.rdx:
            sys.stdout.buffer.write(span)
            sys.stdout.buffer.flush()
        elif not sys.stdin.buffer.readinto(span):
            os._exit(0)

    def fault(session, _, vector, code):
        print(f"exception {vector} at {session.cpu.rip:#x}", file=sys.stderr, flush=True)
        os._exit(1)

    session, hook = bochscpu.Session(), bochscpu.Hook()
    session.missing_page_handler = lambda at: bochscpu.memory.page_insert(
        at & -PAGE, base + (at & -PAGE)
    )
    session.cpu.state = start(memory, load(memory, Path(sys.argv[1]).read_bytes()))
    hook.clflush, hook.exception = transfer, fault
    session.run([hook])


if __name__ == "__main__":
    main()
