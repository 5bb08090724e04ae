"""A wheel for Windows has no by-products of the linker, and needs no DLL that a user may lack."""

import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

# Python's own, and those of Windows 10: the kernel and the Universal C Runtime.
PRESENT = re.compile(r"(python3\d+|kernel32|api-ms-win-crt-[\w-]+)\.dll")

with zipfile.ZipFile(sys.argv[1]) as wheel, tempfile.TemporaryDirectory() as folder:
    wheel.extractall(folder)
    suffixes = {path.suffix for path in Path(folder, "rnnprim").rglob("*.*")}
    assert suffixes == {".py", ".pyi", ".pxd", ".pyd", ".typed"}, suffixes
    modules = list(Path(folder).rglob("*.pyd"))
    headers = subprocess.check_output(["objdump", "--private-headers", *modules], text=True)
needed = {name.lower() for name in re.findall(r"DLL Name: (\S+)", headers)}
assert needed and all(map(PRESENT.fullmatch, needed)), needed
print(f"{len(modules)} modules need only {', '.join(sorted(needed))}")
