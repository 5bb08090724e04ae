"""Builds the Cython modules, and each kernel source once for each ISA of the target architecture.

RNNPRIM_OPENMP=0 builds without OpenMP; RNNPRIM_WERROR=1 makes C warnings errors. An -O level in
CFLAGS applies to the Cython modules; the kernels are always optimized. RNNPRIM_TARGETS names the
ISAs to build beside `generic`: by default all, and with `native` the best that this CPU has.

For Windows the compiler is the Clang of the `ziglang` package, since MSVC has no vector extensions.

Each object and library is made again only if its command, or the contents of a file that it was
made from, has changed.
"""

from __future__ import annotations

import filecmp
import functools
import gc
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

# isort: split
from distutils.ccompiler import CCompiler, new_compiler  # setuptools provides it, once imported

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
KERNEL_SOURCES = sorted(map(str, Path("include/rnnprim").rglob("target.c")))
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "auto_pickle": False,
    "freethreading_compatible": True,
    # Without quoted source in the C, most edits of a .pxd file leave its users' C as it was.
    "emit_code_comments": False,
}
# Cython writes its helpers, such as memoryviews, into this module once and not into each.
SHARED_MODULE = "rnnprim._core._cython"
JOBS = min(os.cpu_count() or 1, 8)

# Cython's syntax trees are large, and walking them for garbage would take most of its time.
gc.set_threshold(1_000_000)


def is_for_windows() -> bool:
    return sysconfig.get_platform().startswith("win")


def target_architecture() -> str:
    name = sysconfig.get_platform().rpartition("-")[2]
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def windows_compiler(default: CCompiler) -> CCompiler:
    """Zig's Clang, with the folders and macros that setuptools gave to its own choice."""
    if sysconfig.get_platform() != "win-amd64":
        raise SystemExit(f"on Windows rnnprim needs x86-64; this is {sysconfig.get_platform()}")

    def flags(*variables: str) -> list[str]:
        words = shlex.split(" ".join(os.environ.get(name, "") for name in variables), posix=False)
        return [word.replace('"', "") for word in words]  # a backslash is part of a path

    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
    # Only under MSVC do older Pythons' headers define MS_WIN64. At -O0 Zig would add UBSan.
    settings = ["-DMS_WIN64=", "-DNDEBUG", "-fno-sanitize=undefined"]
    compiler = new_compiler(compiler="unix")
    compiler.set_executables(
        compiler_so=[*zig, *settings, *flags("CPPFLAGS", "CFLAGS")],
        linker_so=[*zig, "-shared", "-O2", "-s", *flags("LDFLAGS")],
    )
    compiler.include_dirs, compiler.library_dirs = default.include_dirs, default.library_dirs
    compiler.macros = default.macros
    return compiler


def chosen(targets: dict[str, list[str]]) -> dict[str, list[str]]:
    """Those named in RNNPRIM_TARGETS, with spaces or commas between; by default, all."""
    names = os.environ.get("RNNPRIM_TARGETS", "").replace(",", " ").split() or list(targets)
    if names == ["native"]:
        return targets
    if unknown := set(names) - {*targets, "generic"}:
        known = ", ".join([*targets, "generic"]) + "; or native alone"
        raise SystemExit(f"RNNPRIM_TARGETS has {min(unknown)!r}; expected some of {known}")
    return {name: flags for name, flags in targets.items() if name in names}


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digests(paths: Iterable[str]) -> dict[str, str | None]:
    return {
        path: digest(Path(path).read_bytes()) if os.path.exists(path) else None for path in paths
    }


def included_files(rule: Path) -> list[str]:
    """The prerequisites in the make rule that a compiler writes for -MMD."""
    text = os.fsdecode(rule.read_bytes()).replace("\r", "")
    names = re.findall(r"(?:\\.|[^\s\\])+", text.partition(": ")[2])
    return [re.sub(r"\\([ #])", r"\1", name).replace("$$", "$") for name in names]


class BuildExtensions(build_ext):
    def run(self) -> None:
        if self.editable_mode:
            # pip would compile in a temporary folder. This is the one of `build_ext --inplace`.
            self.build_temp = f"build/temp.{self.plat_name}-{sys.implementation.cache_tag}"
        super().run()
        for folder in {self.build_lib, "." if self.inplace else self.build_lib}:
            remove_orphans(Path(folder), {module.name for module in self.extensions})

    def build_extensions(self) -> None:
        if is_for_windows():
            self.compiler = windows_compiler(self.compiler)
        modules = {extension.name: extension for extension in self.extensions}
        targets = self.buildable_targets()
        table = modules["rnnprim._core.base.targets"]
        table.define_macros.append(("RP_TARGETS", " ".join(f"X({name})" for name in targets)))
        team = modules["rnnprim._core.base.team"]
        # Cython sets some variables that only OpenMP's pragmas read.
        team.extra_compile_args.append("-Wno-unused-but-set-variable")
        if os.environ.get("RNNPRIM_OPENMP") != "0" and not is_for_windows():
            self.add_openmp(team)

        with ThreadPoolExecutor(self.parallel or JOBS) as pool:
            # The kernels take longest, so they start first.
            kernels = [
                pool.submit(
                    self.compile, source, name, [("RP_TARGET", name)], ["include"], KERNEL + flags
                )
                for source in KERNEL_SOURCES
                for name, flags in targets.items()
            ]
            compiled = pool.map(self.compile_module, self.extensions)
            objects = dict(zip(modules, compiled, strict=True))
            objects[table.name] += [kernel.result() for kernel in kernels]
            list(pool.map(self.link, self.extensions, objects.values()))

    def get_libraries(self, module: Extension) -> list[str]:
        if not is_for_windows():
            return super().get_libraries(module)
        threading = "t" if sysconfig.get_config_var("Py_GIL_DISABLED") else ""
        return [f"python{sys.version_info.major}{sys.version_info.minor}{threading}"]

    def copy_extensions_to_source(self) -> None:
        """Replaces the libraries that differ, whichever is the newer."""
        for module in self.extensions:
            installed = Path(self.get_ext_filename(module.name))
            built = self.build_lib / installed
            if not (installed.exists() and filecmp.cmp(built, installed, shallow=False)):
                installed.unlink(missing_ok=True)  # a running process may have it mapped
                shutil.copy(built, installed)

    @functools.cached_property
    def toolchain(self) -> list[object]:
        """The commands, which hold CC, CFLAGS and the like, and the compiler's version."""
        command = self.compiler.compiler_so
        version = subprocess.run([*command, "--version"], capture_output=True).stdout
        return [command, self.compiler.linker_so, self.compiler.include_dirs, version]

    def unless_done(self, name: str, settings: object, make: Callable[[], list[str]]) -> None:
        """Calls `make`, unless the settings and the files that it last returned are unchanged."""
        record = Path(self.build_temp, "records", digest(name.encode()))
        key = digest(repr([self.toolchain, settings]).encode())
        try:
            old_key, files = json.loads(record.read_text())
            if not self.force and old_key == key and files == digests(files):
                return
        except (OSError, ValueError):
            record.parent.mkdir(parents=True, exist_ok=True)
        started = record.with_suffix(".new")
        started.touch()
        paths = make()
        # A source that was edited meanwhile may not be what the compiler read.
        sources = [path for path in paths if path.endswith((".c", ".h"))]
        edited = any(os.path.getmtime(path) > started.stat().st_mtime for path in sources)
        started.write_text(json.dumps([None if edited else key, digests(paths)]))
        started.replace(record)

    def compile(
        self,
        source: str,
        subfolder: str,
        macros: list[tuple[str, str]],
        include_dirs: list[str],
        flags: list[str],
    ) -> str:
        folder = os.path.join(self.build_temp, subfolder)
        (built,) = self.compiler.object_filenames([source], output_dir=folder)
        rule = Path(built).with_suffix(".d")

        def make() -> list[str]:
            print(f"Compiling {built}\n", end="", flush=True)  # one write, among the threads
            arguments = [*flags, "-MMD", "-MF", str(rule)]
            self.compiler.compile(
                [source], folder, macros, include_dirs, self.debug, extra_postargs=arguments
            )
            return [built, *included_files(rule)]

        self.unless_done(built, [macros, include_dirs, flags, bool(self.debug)], make)
        return built

    def compile_module(self, module: Extension) -> list[str]:
        settings = module.define_macros, module.include_dirs, module.extra_compile_args
        return [self.compile(source, "", *settings) for source in module.sources]

    def link(self, module: Extension, objects: list[str]) -> None:
        library = self.get_ext_fullpath(module.name)
        libraries, flags = self.get_libraries(module), module.extra_link_args
        if is_for_windows():  # or the linker would leave its import library in the package
            flags = [*flags, f"-Wl,--out-implib={Path(self.build_temp, module.name)}.lib"]

        def make() -> list[str]:
            Path(library).unlink(missing_ok=True)  # or else setuptools goes by its date
            self.compiler.link_shared_object(
                objects, library, libraries=libraries, extra_postargs=flags
            )
            return [library, *objects]

        self.unless_done(module.name, [library, objects, libraries, flags], make)

    def accepts(self, flags: list[str], source: str = "", link: list[str] | None = None) -> bool:
        """Whether a small library builds. It is never run, so this holds for cross builds too.

        Only a success is remembered, since a missing library may be installed later.
        """

        def make() -> list[str]:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "probe.c")
                path.write_text(source or "int probe;\n")
                objects = self.compiler.compile([str(path)], folder, extra_postargs=flags)
                if link is not None:
                    self.compiler.link_shared_object(objects, f"{path}.so", extra_postargs=link)
            return []

        try:
            self.unless_done(repr([flags, source, link]), None, make)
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
        self.warn("the compiler has no OpenMP: rnnprim will use only its own threads")

    def macros(self, flags: list[str]) -> set[str]:
        """The compiler's names for the vector extensions that these flags turn on."""
        command = [*self.compiler.compiler_so, *flags, "-dM", "-E", "-x", "c", "-"]
        defined = subprocess.check_output(command, input="", text=True)
        return set(re.findall(r"__(?:AVX\w*|FMA|F16C)__", defined))

    def buildable_targets(self) -> dict[str, list[str]]:
        architecture = target_architecture()
        wanted = {**chosen(TARGETS.get(architecture, {})), "generic": []}
        targets = {name: flags for name, flags in wanted.items() if self.accepts(flags)}
        if architecture == "x86_64" and os.environ.get("RNNPRIM_TARGETS") == "native":
            native = self.macros(["-march=native"])
            best = next(name for name, flags in targets.items() if self.macros(flags) <= native)
            return {name: targets[name] for name in (best, "generic")}
        if architecture != "x86_64":
            order = next((flags for flags in KEEP_ORDER if self.accepts([*flags, "-Werror"])), [])
            targets = {name: flags + order for name, flags in targets.items()}
        for name in wanted.keys() - targets.keys():
            self.warn(f"the compiler cannot build the {name} kernels")
        return targets


def remove_orphans(folder: Path, extensions: set[str]) -> None:
    """Deletes the built modules whose source is gone, which Python would go on importing."""
    for path in list((folder / "rnnprim").rglob("*")):
        source = path.relative_to(folder)
        module = ".".join([*source.parent.parts, source.name.partition(".")[0]])
        if path.suffix in (".so", ".pyd") and module not in extensions:
            path.unlink()
        if path.suffix in (".py", ".pyi") and not source.exists():
            path.unlink()


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=["include", numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_23_API_VERSION")],
        extra_compile_args=list(MODULE),
    )


def translated_modules() -> list[Extension]:
    """Cython goes by dates, and then by a cache of contents. The dates miss a change of options."""
    folder = Path("build/cython")
    record, options = folder / "directives.json", [DIRECTIVES, SHARED_MODULE]
    changed = record.exists() and json.loads(record.read_text()) != options
    sources = [
        *sorted(Path("rnnprim").rglob("*.pyx")),
        Path(SHARED_MODULE.replace(".", "/") + ".c"),
    ]
    # Cython caches a failure as an empty archive, and would not give its error message again.
    for archive in folder.glob("cache/*.zip"):
        archive.unlink(missing_ok=True)
    modules = cythonize(
        [extension(source) for source in sources],
        build_dir=str(folder),
        cache=str(folder / "cache"),
        force=changed or None,
        nthreads=JOBS,
        compiler_directives=DIRECTIVES,
        shared_utility_qualified_name=SHARED_MODULE,
    )
    if changed or not record.exists():
        record.write_text(json.dumps(options))
    return modules


def choose_one_architecture() -> None:
    """On macOS, a universal Python would compile for two at once, and no flags fit both."""
    system, _, architecture = sysconfig.get_platform().rpartition("-")
    if architecture.startswith("universal"):
        flags = os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}").split()
        if len(flags) != 2:
            raise SystemExit(f"ARCHFLAGS is {' '.join(flags)!r}; expected one architecture")
        os.environ["_PYTHON_HOST_PLATFORM"] = f"{system}-{flags[1]}"


if __name__ == "__main__":  # Cython's worker processes import this file where they cannot fork
    choose_one_architecture()
    setup(cmdclass={"build_ext": BuildExtensions}, ext_modules=translated_modules())
