"""Reads the machine code of objects, through objdump.

    python tests/emulation/disassembly.py ARCHITECTURE OBJECT

prints the instruction counts of the inner loops of every GEMM tile in a target's object.
"""

import re
import subprocess
import sys
from typing import NamedTuple

# For each architecture: its vector multiply-adds, and its stores from a vector or float register.
MULTIPLY_ADD = {
    "aarch64": r"(fmla|smlal2?|sdot) v\d+\.4s",
    "s390x": r"(vfma[sd]b|vma[eo]h) ",
    "x86_64": r"(vfmadd\d+ps|vpmaddwd|vpdpbusd|vpdpwssd|vdpbf16ps) ",
}
STORE = {
    "aarch64": r"st\w+ \{?[qvds]\d",
    "s390x": r"(vst\w*|st[de]y?) ",
    "x86_64": r"v?mov\w+ %[xyz]mm\d+,.*\(",
}


class Instruction(NamedTuple):
    address: int
    text: str


class Function(NamedTuple):
    name: str
    address: int
    body: list[Instruction]


class Loop(NamedTuple):
    instructions: int
    multiply_adds: int
    stores: int


def functions(architecture, path):
    command = [f"{architecture}-linux-gnu-objdump", "--disassemble", "--no-show-raw-insn", path]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    found = []
    for line in listing.splitlines():
        if label := re.fullmatch(r"([0-9a-f]+) <(.+)>:", line):
            found.append(Function(label[2], int(label[1], 16), []))
        elif code := re.fullmatch(r" *([0-9a-f]+):\t(.+)", line):
            text = " ".join(code[2].replace("{vex}", "").split())
            found[-1].body.append(Instruction(int(code[1], 16), text))
    return found


def inner_loops(architecture, body):
    """The loops that have multiply-adds and no jump inside; first the one with the most."""
    jumps = {}
    for address, text in body:
        if target := re.search(r"\b([0-9a-f]+) <", text):
            jumps[address] = int(target[1], 16)
    loops = []
    for end, start in jumps.items():
        aside = range(0)
        if start > end and (back := min((a for a in jumps if a >= start), default=0)):
            aside, start = range(start, back + 1), jumps[back]  # it closes by way of a short block
        if start < end and not any(start <= address < end for address in jumps):
            inside = [text for address, text in body if start <= address <= end or address in aside]
            multiply_adds, stores = (
                sum(bool(re.match(pattern[architecture], text)) for text in inside)
                for pattern in (MULTIPLY_ADD, STORE)
            )
            if multiply_adds:
                loops.append(Loop(len(inside), multiply_adds, stores))
    return sorted(loops, key=lambda loop: -loop.multiply_adds)


def tile_loops(architecture, code):
    """The inner loops of each tile among some functions, by precision, rows and vectors."""
    return {
        (shape[1].lower(), int(shape[2]), int(shape[3])): inner_loops(architecture, body)
        for name, _, body in code
        if (shape := re.fullmatch(r"tiles_(\w+)_(\d+)_(\d+)", name))
    }


if __name__ == "__main__":
    tiles = tile_loops(sys.argv[1], functions(*sys.argv[1:]))
    for (precision, rows, vectors), loops in sorted(tiles.items()):
        print(f"{precision:6}{rows} x {vectors:<3}", *loops)
