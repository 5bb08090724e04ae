"""Prints the lowest versions that pyproject.toml allows, as requirements for pip.

Each argument is `python`, `build`, `dependencies` or the name of an extra.
"""

import sys
from pathlib import Path

import tomllib

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
project = settings["project"]
groups = project["optional-dependencies"] | {
    "python": [project["requires-python"]],
    "build": settings["build-system"]["requires"],
    "dependencies": project["dependencies"],
}
for group in sys.argv[1:]:
    for requirement in groups[group]:
        if "sys_platform == 'win32'" in requirement:
            continue
        name, version = requirement.split(">=")
        print(f"{name}=={version}" if name else version)
