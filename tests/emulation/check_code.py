"""What the compilers made of the kernels. This runs on the host."""

import itertools
import os
import re
import subprocess
from pathlib import Path

import pytest
from disassembly import functions, tile_loops

import rnnprim
from rnnprim._core.base import targets

WORK = Path(os.environ["RNNPRIM_EMULATION_DIR"])
# Vector multiply-adds for one sum and one group of weights: in f32 or f16, in bf16, in int8 and in
# int16. On x86-64 it is at least one.
COST = {
    ("aarch64", "neon"): (1, 2, 4, 2),
    ("aarch64", "neon_dot"): (1, 2, 1, 2),
    ("s390x", "s390x_vx"): (2, 4, 4, 2),
    ("s390x", "s390x_vxe"): (1, 2, 4, 2),
}


def check_loops(architecture, target, code):
    tiles = tile_loops(architecture, code)
    real, bf16, int8, int16 = COST.get((architecture, target), (1, 1, 1, 1))
    cost = {"f32": real, "f16": real, "bf16": bf16, "int8": int8, "int16": int16}
    assert {precision for precision, _, _ in tiles} >= cost.keys()
    for shape, loops in tiles.items():
        precision, rows, vectors = shape
        least = rows * vectors * cost.get(precision, 1)
        assert loops and loops[0].multiply_adds >= least, (shape, loops)
        assert not any(loop.stores for loop in loops), (shape, loops)


@pytest.mark.parametrize(("architecture", "target"), COST)
def test_inner_loops_are_vector_multiply_adds_and_spill_nothing(architecture, target):
    path = WORK / architecture / "objects" / target / "include/rnnprim/target.o"
    check_loops(architecture, target, functions(architecture, path))


def test_clang_keeps_the_sums_in_registers_on_aarch64(tmp_path):
    """It is the compiler of macOS. The flags are those of setup.py."""
    flags = "-O2 -fwrapv -ffp-contract=off -Wall -Wextra -Werror -mllvm -enable-misched=0"
    target = ["--target=aarch64-linux-gnu", "-march=armv8.2-a+dotprod", "-DRP_TARGET=neon_dot"]
    source, path = Path(__file__).parents[2] / "include/rnnprim/target.c", tmp_path / "target.o"
    subprocess.run(["clang", *flags.split(), *target, "-c", source, "-o", path], check=True)
    check_loops("aarch64", "neon_dot", functions("aarch64", path))


def kernel_addresses():
    """The addresses of each ISA's functions. The linker is given each target.c for every ISA."""
    symbols = subprocess.check_output(["readelf", "--syms", "--wide", targets.__file__], text=True)
    copies = [part for part in re.split(r" FILE .* ABS ?", symbols) if part.startswith("target.c")]
    assert copies and len(copies) % len(targets.BUILT) == 0
    addresses = {target.name: set() for target in targets.BUILT}
    for name, copy in zip(itertools.cycle(addresses), copies):
        addresses[name] |= {int(a, 16) for a in re.findall(r": (\w+) +\w+ FUNC +LOCAL", copy)}
    return addresses


def test_the_x86_64_inner_loops_spill_nothing():
    code, wide = functions("x86_64", targets.__file__), kernel_addresses()
    assert wide.pop("generic") and wide
    for name, addresses in wide.items():
        check_loops("x86_64", name, [each for each in code if each.address in addresses])


def test_the_x86_64_baseline_has_no_avx():
    """Looks at the linked modules, where only the kernels of the wide ISAs may have any."""
    wide = kernel_addresses()
    assert wide.pop("generic") and wide
    for module in Path(rnnprim.__file__).parent.rglob("*.so"):
        with_avx = {
            function.address: function.name
            for function in functions("x86_64", module)
            if any(text.startswith(("v", "k")) for _, text in function.body)
        }
        for addresses in wide.values() if module == Path(targets.__file__) else ():
            assert [with_avx.pop(address) for address in addresses & with_avx.keys()]
        assert not with_avx, module
