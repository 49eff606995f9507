"""Counting what one thread of a compiled NVIDIA kernel executes, from its machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from math import prod
from typing import NamedTuple

import triton

# By the unit that runs them. Each also counts among "all".
KINDS = {
    "float64": re.compile(r"D(ADD|MUL|FMA|SETP|MNMX)|MUFU\.\w+64H"),
    "float64 conversion": re.compile(r"(F2F|I2F|F2I|FRND)\S*F64"),
    "special": re.compile(r"MUFU(?!\S*64H)|(F2F|I2F|F2I|FRND)\b(?!\S*F64)"),
    "integer": re.compile(r"F?SEL|[IF]SETP|P?LOP3|PRMT|SHF\b|IADD3|LEA|(F|V?I)MNMX|IABS|MOV|F2FP"),
    "exchange": re.compile(r"SHFL|LDS|STS"),
}
_LONGEST_CALL = 12  # Instructions around a call, to pass its arguments and results.


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str

    @property
    def target(self):
        """The address that it branches to, if it does."""
        if not self.opcode.startswith("BRA"):
            return None
        return int(re.findall(r"0x[0-9a-f]+", self.operands)[-1], 16)


class Resources(NamedTuple):
    registers: int
    spilled: int  # Bytes for each thread.
    shared: int  # Bytes for each program.


def resources(binary):
    usage = re.search(r"REG:(\d+) STACK:(\d+)", _dump(binary, "-res-usage"))
    return Resources(int(usage[1]), int(usage[2]), binary.metadata.shared)


def count(binary, trips):
    """The instructions of each kind. `trips` are those of the source's loops, in their order."""
    code = _usual_path(binary)
    loops = [range(each.target, each.address + 1) for each in code if each.target is not None]
    loops = sorted(filter(None, loops), key=lambda loop: (loop.start, -loop.stop))
    if len(loops) != len(trips):
        # The compiler has unrolled or removed a loop, so each counts as the longest.
        trips = [max(trips, default=1)] * len(loops)
    counts = Counter()
    for address, opcode, _ in code:
        times = prod(n for loop, n in zip(loops, trips, strict=True) if address in loop)
        counts["all"] += times
        for kind, pattern in KINDS.items():
            if pattern.match(opcode):
                counts[kind] += times
    return counts


def _usual_path(binary):
    """The instructions, without the subroutines for rare operands and the calls of those."""
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([\w.]+)\s*([^;]*);"
    code = [
        Instruction(int(address, 16), opcode, operands)
        for address, opcode, operands in re.findall(pattern, _dump(binary, "-sass"))
    ]
    code = code[: 1 + max(i for i, each in enumerate(code) if each.opcode == "EXIT")]
    calls = set()
    for i, branch in enumerate(code):
        if branch.target is not None:
            skipped = [each for each in code[i + 1 :] if each.address < branch.target]
            if len(skipped) < _LONGEST_CALL and any("CALL" in each.opcode for each in skipped):
                calls.update(skipped)
    return [each for each in code if each not in calls]


def _dump(binary, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        # Its warnings, about the format of the file, would bury the table.
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout
