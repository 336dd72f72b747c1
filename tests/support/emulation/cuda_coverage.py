"""Prints how much of the CUDA path the emulation has executed, and fails if anything but NCCL's calls is left.

`make gpu-emulation` runs it after the tests, with COVERAGE_FILE set as it was for them.
"""

import ast
import os
import re
import sys
from pathlib import Path

from coverage import Coverage

from tests.support.paths import ROOT

# All of these files is on the CUDA path, and so is all of a file that imports Triton.
WHOLE_FILES = ("lora_cache/device.py", "*/cuda_*.py", "lora_cache/kernels/triton/*.py")
NAMES_CUDA = re.compile(r"torch\.cuda|\.is_cuda|== 'cuda'|pin_memory")


def lines_of(nodes):
    return {line for node in nodes for line in range(node.lineno, node.end_lineno + 1)}


def decorators(node):
    return {ast.unparse(each).partition("(")[0] for each in getattr(node, "decorator_list", ())}


def cuda_lines(path, tree):
    """In other files, the path is each statement that names CUDA, what it guards, and functions named after GPUs."""
    if any(map(path.match, WHOLE_FILES)) or re.search(r"^(import|from) triton", path.read_text(), re.MULTILINE):
        return lines_of(tree.body)
    lines = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            lines |= lines_of(node.body) if "gpu" in node.name else set()
        elif isinstance(node, ast.stmt) and NAMES_CUDA.search(header := ast.unparse(node).partition("\n")[0]):
            lines |= {node.lineno} | lines_of([] if header.startswith("if not") else getattr(node, "body", []))
    return lines


def exempt_lines(tree):
    """Kernels run as PTX and not as Python, and a GPU never runs what is written for Triton's interpreter."""
    lines = set()
    for node in ast.walk(tree):
        is_kernel_code = decorators(node) & {"triton.jit", "inline"}
        is_interpreter_code = isinstance(node, ast.If) and ast.unparse(node.test) == "INTERPRETED"
        if is_kernel_code or is_interpreter_code or (isinstance(node, ast.ClassDef) and node.name == "NcclGroup"):
            lines |= lines_of(node.body)
    return lines


def main():
    coverage = Coverage()
    coverage.combine(keep=True)
    noted = Path(os.environ["COVERAGE_FILE"]).parent.glob("kernels.*")
    launched = {name for file in noted for name in file.read_text().split()}
    problems = []
    for path in sorted((ROOT / "lora_cache").rglob("*.py")):
        tree, name = ast.parse(path.read_text()), path.relative_to(ROOT)
        _, statements, _, missing, _ = coverage.analysis2(str(path))
        if wanted := (cuda_lines(path, tree) - exempt_lines(tree)) & set(statements):
            print(f"{len(wanted - set(missing)):4} of {len(wanted):4} statements executed in {name}")
        problems += [f"{name}:{line} was never executed" for line in missing if line in wanted]
        kernels = [node for node in ast.walk(tree) if "triton.jit" in decorators(node)]
        problems += [
            f"{name}:{each.lineno} never did any work on sm_90" for each in kernels if each.name not in launched
        ]
    print("Kernels that ran as compiled for sm_90:", ", ".join(sorted(launched)))
    if problems:
        sys.exit("\n".join([*problems, "Add a test for each to tests/emulation. See docs/gpu-emulation.md."]))


if __name__ == "__main__":
    main()
