"""Builds the Cython modules, and the kernel source once for each ISA of the target architecture.

RNNPRIM_OPENMP=0 builds without OpenMP; RNNPRIM_WERROR=1 makes C warnings errors. An -O level in
CFLAGS applies to the Cython modules; the kernels are always optimized. RNNPRIM_TARGETS names the
ISAs to build beside `generic`; by default, all.
"""

from __future__ import annotations

import os
import platform
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# For each architecture, best first: the name of a header in include/rnnprim/isa, and its flags.
TARGETS = {
    "x86_64": {
        "avx512_bf16": [*AVX512, "-mavx512vnni", "-mavx512bf16"],
        "avx512_vnni": [*AVX512, "-mavx512vnni"],
        "avx512": AVX512,
        "avx2_vnni": [*AVX2, "-mavxvnni"],
        "avx2": AVX2,
    },
    "aarch64": {
        "neon_dot": ["-march=armv8.2-a+dotprod"],
        "neon": [],
    },
    "s390x": {
        "s390x_vxe": ["-march=z14", "-mzvector"],
        "s390x_vx": ["-march=z13", "-mzvector"],
    },
}

# Fused multiply-add is an explicit operation, so that every path rounds alike. Integer sums wrap.
COMMON = ["-g0", "-fwrapv", "-ffp-contract=off", "-Wall"]
if os.environ.get("RNNPRIM_WERROR") == "1":
    COMMON.append("-Werror")
KERNEL = ["-O2", *COMMON, "-std=gnu11", "-Wextra", "-fvisibility=hidden"]
MODULE = [*COMMON, "-Wno-unused-function"]  # Cython leaves some helpers unused
if not any(flag.startswith("-O") for flag in os.environ.get("CFLAGS", "").split()):
    MODULE.insert(0, "-O2")
# Except on x86, GCC and Clang hoist loads before they allocate registers, which spills a tile's
# sums. Each has its own flag against that.
KEEP_ORDER = ["-fno-schedule-insns"], ["-mllvm", "-enable-misched=0"]
HEADERS = sorted(str(path) for path in Path("include").rglob("*.[ch]"))
JOBS = min(os.cpu_count() or 1, 8)


def chosen(targets: dict[str, list[str]]) -> dict[str, list[str]]:
    """Those named in RNNPRIM_TARGETS, with spaces or commas between; by default, all."""
    names = os.environ.get("RNNPRIM_TARGETS", "").replace(",", " ").split() or list(targets)
    if unknown := set(names) - {*targets, "generic"}:
        known = ", ".join([*targets, "generic"])
        raise SystemExit(f"RNNPRIM_TARGETS has {min(unknown)!r}; expected some of {known}")
    return {name: flags for name, flags in targets.items() if name in names}


class BuildExtensions(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or JOBS

    def build_extensions(self) -> None:
        modules = {extension.name: extension for extension in self.extensions}
        self.add_kernels(modules["rnnprim._core.base.targets"])
        team = modules["rnnprim._core.base.team"]
        # Cython sets some variables that only OpenMP's pragmas read.
        team.extra_compile_args.append("-Wno-unused-but-set-variable")
        if os.environ.get("RNNPRIM_OPENMP") != "0":
            self.add_openmp(team)
        super().build_extensions()

    def accepts(self, flags: list[str], source: str = "", link: list[str] | None = None) -> bool:
        """Whether a small library builds. It is never run, so this holds for cross builds too."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "probe.c")
            path.write_text(source or "int probe;\n")
            try:
                objects = self.compiler.compile([str(path)], folder, extra_postargs=flags)
                if link is not None:
                    self.compiler.link_shared_object(objects, f"{path}.so", extra_postargs=link)
            except (CompileError, LinkError):
                return False
        return True

    def add_openmp(self, module: Extension) -> None:
        source = "#include <omp.h>\nint probe(void) { return omp_get_max_threads(); }\n"
        apple = ["-Xpreprocessor", "-fopenmp"], ["-lomp"]
        for flags, link in (["-fopenmp"], ["-fopenmp"]), apple:
            if self.accepts(flags, source, link):
                module.extra_compile_args = [*module.extra_compile_args, *flags]
                module.extra_link_args = link
                return
        self.warn("the compiler has no OpenMP: rnnprim will run on one thread")

    def add_kernels(self, module: Extension) -> None:
        architecture = sysconfig.get_platform().rpartition("-")[2].replace("arm64", "aarch64")
        wanted = {**chosen(TARGETS.get(architecture, {})), "generic": []}
        targets = {name: flags for name, flags in wanted.items() if self.accepts(flags)}
        if architecture != "x86_64":
            order = next((flags for flags in KEEP_ORDER if self.accepts([*flags, "-Werror"])), [])
            targets = {name: flags + order for name, flags in targets.items()}
        for name in wanted.keys() - targets.keys():
            self.warn(f"the compiler cannot build the {name} kernels")
        with ThreadPoolExecutor(JOBS) as pool:
            module.extra_objects = list(pool.map(self.compile_target, targets, targets.values()))
        module.depends = [*module.depends, *module.extra_objects]
        module.define_macros.append(("RP_TARGETS", " ".join(f"X({name})" for name in targets)))

    def compile_target(self, name: str, flags: list[str]) -> str:
        sources, folder = ["include/rnnprim/target.c"], os.path.join(self.build_temp, name)
        (built,) = self.compiler.object_filenames(sources, output_dir=folder)
        newest = max(map(os.path.getmtime, HEADERS))
        if self.force or not os.path.exists(built) or os.path.getmtime(built) < newest:
            self.compiler.compile(
                sources, folder, macros=[("RP_TARGET", name)], extra_postargs=KERNEL + flags
            )
        return built


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=["include", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_23_API_VERSION")],
        extra_compile_args=list(MODULE),
        depends=["include/rnnprim/kernels.h"],
    )


def choose_one_architecture() -> None:
    """On macOS, a universal Python would compile for two at once, and no flags fit both."""
    system, _, architecture = sysconfig.get_platform().rpartition("-")
    if architecture.startswith("universal"):
        flags = os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}").split()
        if len(flags) != 2:
            raise SystemExit(f"ARCHFLAGS is {' '.join(flags)!r}; expected one architecture")
        os.environ["_PYTHON_HOST_PLATFORM"] = f"{system}-{flags[1]}"


choose_one_architecture()
setup(
    cmdclass={"build_ext": BuildExtensions},
    ext_modules=cythonize(
        [extension(source) for source in sorted(Path("rnnprim").rglob("*.pyx"))],
        build_dir="build/cython",
        nthreads=JOBS,
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    ),
)
