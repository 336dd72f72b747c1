"""Pins, in constraints.txt, the installed version of everything that lora-cache, its extras and its dev tools need."""

import sys
import tomllib
from importlib.metadata import distribution
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
# A CUDA build of torch requires one exact Triton. A CPU build requires none, so pip would choose one that no GPU runs.
TRITON_OF_TORCH = {"2.13.0": "3.7.1"}

project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
lines = chain(project["dependencies"], *project["optional-dependencies"].values())
pending = [(line, "") for line in lines if Requirement(line).name != project["name"]]
versions, visited = {}, set()
while pending:
    line, asked_extra = pending.pop()
    requirement = Requirement(line)
    if requirement.marker and not requirement.marker.evaluate({"extra": asked_extra}):
        continue
    name, installed = canonicalize_name(requirement.name), distribution(requirement.name)
    versions[name] = Version(installed.version).public  # without a build's tag, such as +cpu
    for extra in {"", *requirement.extras}:
        if (name, extra) not in visited:
            visited.add((name, extra))
            pending += [(needed, extra) for needed in installed.requires or ()]

if versions["triton"] != TRITON_OF_TORCH.get(versions["torch"]):
    sys.exit(
        f"Triton {versions['triton']} is not known to be the one that the CUDA build of torch {versions['torch']} "
        "requires. Install that one, and name it in TRITON_OF_TORCH."
    )
pins = [f"{name}=={version}" for name, version in sorted(versions.items())]
header = "# The tested versions, written by `make constraints`. Triton is the one that torch's CUDA build requires."
(ROOT / "constraints.txt").write_text("\n".join([header, *pins, ""]))
