"""What the compilers made of the kernels. This runs on the host."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from disassembly import functions, tile_loops

import rnnprim

WORK = Path(os.environ["RNNPRIM_EMULATION_DIR"])
# Vector multiply-adds for one sum and one group of weights: in f32 or f16, in bf16, and in int8.
COST = {
    ("aarch64", "neon"): (1, 2, 4),
    ("aarch64", "neon_dot"): (1, 2, 1),
    ("s390x", "s390x_vx"): (2, 4, 4),
    ("s390x", "s390x_vxe"): (1, 2, 4),
}


def check_loops(architecture, target, path):
    loops = tile_loops(architecture, path)
    real, bf16, int8 = COST[architecture, target]
    cost = {"f32": real, "f16": real, "bf16": bf16, "int8": int8}
    assert {precision for precision, _, _ in loops} == cost.keys()
    for shape, loop in loops.items():
        precision, rows, vectors = shape
        assert loop and loop.multiply_adds >= rows * vectors * cost[precision], (shape, loop)
        assert loop.stores == 0, (shape, loop)


@pytest.mark.parametrize(("architecture", "target"), COST)
def test_inner_loops_are_vector_multiply_adds_and_spill_nothing(architecture, target):
    (path,) = (WORK / architecture / "objects" / target).rglob("target.o")
    check_loops(architecture, target, path)


def test_clang_keeps_the_sums_in_registers_on_aarch64(tmp_path):
    """It is the compiler of macOS. The flags are those of setup.py."""
    flags = "-O2 -fwrapv -ffp-contract=off -Wall -Wextra -Werror -mllvm -enable-misched=0"
    target = ["--target=aarch64-linux-gnu", "-march=armv8.2-a+dotprod", "-DRP_TARGET=neon_dot"]
    source, path = Path(__file__).parents[2] / "include/rnnprim/target.c", tmp_path / "target.o"
    subprocess.run(["clang", *flags.split(), *target, "-c", source, "-o", path], check=True)
    check_loops("aarch64", "neon_dot", path)


def kernel_functions(module):
    """The addresses of the functions of each copy of target.c, in the order of linking."""
    symbols = subprocess.check_output(["readelf", "--syms", "--wide", module], text=True)
    copies = []
    for source in re.split(r" FILE .* ABS ?", symbols):
        if source.startswith("target.c"):
            copies.append({int(a, 16) for a in re.findall(r": (\w+) +\w+ FUNC +LOCAL", source)})
    return copies


def test_the_x86_64_baseline_has_no_avx():
    """Looks at the linked modules, where only the kernels of the wide ISAs may have any."""
    targets = rnnprim._core.base.targets
    *wide, generic = kernel_functions(targets.__file__)
    assert len(wide) == len(targets.BUILT) - 1 > 0 and targets.BUILT[-1].name == "generic"
    assert generic
    for module in Path(rnnprim.__file__).parent.rglob("*.so"):
        with_avx = {
            function.address: function.name
            for function in functions("x86_64", module)
            if any(text.startswith(("v", "k")) for _, text in function.body)
        }
        for addresses in wide if module == Path(targets.__file__) else ():
            assert [with_avx.pop(address) for address in addresses & with_avx.keys()]
        assert not with_avx, module
