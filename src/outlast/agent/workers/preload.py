"""Reads a script, without running it, to learn whether torch may be imported ahead of it.

torch reads some variables when it is imported. So it is preloaded only when nothing that the
script does before its own ``import torch`` could set one.
"""

import ast
import importlib.machinery
import os
import re
import sys
import warnings
from dataclasses import dataclass

from outlast.forkserver.protocol import Program

# Packages that leave torch's settings alone when they are imported.
_HARMLESS = sys.stdlib_module_names | {
    "PIL", "attr", "attrs", "click", "datasets", "einops", "hydra", "matplotlib", "msgspec",
    "numpy", "omegaconf", "outlast", "pandas", "psutil", "pydantic", "pytest", "requests", "rich",
    "safetensors", "scipy", "tiktoken", "tqdm", "typer", "typing_extensions", "tyro", "wandb",
    "yaml",
}  # fmt: skip
_IMPORT_TORCH = {
    "torch", "torchaudio", "torchvision", "accelerate", "lightning", "pytorch_lightning",
    "transformers",
}  # fmt: skip
_RISKY_NAMES = {
    "putenv", "unsetenv", "environb", "execv", "execve", "execvp", "execvpe", "sched_setaffinity",
    "import_module", "__import__", "exec", "eval", "setdlopenflags", "CDLL", "addsitedir",
}  # fmt: skip
_READS = {"get", "copy", "items", "keys", "values"}
_COMPILER_SETTING = re.compile(r"TORCH(DYNAMO|INDUCTOR|_COMPILE|_DYNAMO|_LOGS|_TRACE)|TRITON_")
_NEEDS_COMPILER = re.compile(r"optim|compile|DataParallel|\bddp\b|fully_shard|checkpoint\b[^=]")
_CALLBACK = re.compile(r"HuggingFaceCallback|LightningCallback")
_MAX_FILES = 200
_MAX_BYTES = 4 * 2**20


@dataclass(frozen=True, slots=True)
class PreloadPlan:
    modules: list[str]  # To preload. With none, each worker is a fresh interpreter.
    elastic: bool
    callback: bool = False  # The script seems to use a framework's callback.


def plan_for(program: Program, search_path: str) -> PreloadPlan:
    if program.kind == "command":
        return PreloadPlan([], elastic=False)
    scan = _ImportScanner(search_path)
    target = program.argv[0]
    if program.kind == "module":
        scan.module(target)
        scan.module(f"{target}.__main__")
    else:
        scan.file(os.path.join(target, "__main__.py") if os.path.isdir(target) else target, "")
    text = "\n".join(scan.texts)
    elastic = re.search(r"outlast\.elastic\b|from outlast import[^#]{0,200}?\belastic\b", text)
    modules = []
    if scan.safe and (scan.imports_torch or elastic):
        modules = ["torch", "numpy.random"]
        needs_compiler = scan.imports_unread_code or _NEEDS_COMPILER.search(text)
        if needs_compiler and not _COMPILER_SETTING.search(text):
            modules.append("torch._dynamo")  # The first optimizer imports it, as slowly as torch.
        modules.append(
            "outlast.worker.preloaded"
            if "outlast" in text
            else "outlast.worker.pytorch.torch_private"
        )
        modules += ["outlast.train"] * bool(re.search(r"outlast(\.| import )(train|integr)", text))
        # Only its top: what lies below imports packages that may touch a GPU. Lightning reads RANK.
        modules += ["transformers"] * (scan.transformers and not scan.has_unknown_code)
    return PreloadPlan(modules, elastic is not None, bool(_CALLBACK.search(text)))


class _ImportScanner:
    def __init__(self, search_path: str) -> None:
        self._search_path = search_path
        self._seen: set[str] = set()
        self.texts: list[str] = []
        self.safe = True
        self.imports_torch = False
        self.imports_unread_code = False  # It imports code that we have not read.
        self.transformers = False
        self.has_unknown_code = False  # Before torch is imported, or after.
        self._past_torch = False

    def file(self, path: str, package: str) -> None:
        if path in self._seen:
            return
        self._seen.add(path)
        try:
            if len(self._seen) > _MAX_FILES or os.path.getsize(path) > _MAX_BYTES:
                raise ValueError("too much to read")
            if not os.path.isfile(path):
                raise ValueError("a pipe can be read only once")
            with open(path, "rb") as file, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                source = file.read()
                tree = ast.parse(source)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            self._mark_unknown()
            return
        self.texts.append(source.decode(errors="replace"))
        for statement in tree.body:
            if _may_configure(statement):
                self._mark_unknown()
            for node in ast.walk(statement):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    self._follow(node, package, unconditional=node is statement)

    def module(self, name: str, *, unconditional: bool = True) -> None:
        top = name.partition(".")[0]
        if top in _IMPORT_TORCH:
            self.imports_torch = True
            self.imports_unread_code |= top != "torch"
            self.transformers |= top == "transformers"
            self._past_torch |= (
                unconditional and top != "transformers"
            )  # That one imports torch lazily.
            return
        finder = importlib.machinery.PathFinder
        paths = [self._search_path, *filter(None, os.environ.get("PYTHONPATH", "").split(":"))]
        if top == "outlast" or finder.find_spec(top, paths) is None:
            if top not in _HARMLESS:
                self._mark_unknown()
            return
        past_torch, parts = self._past_torch, name.split(".")
        for depth in range(1, len(parts) + 1):
            spec = finder.find_spec(parts[depth - 1], paths)
            if spec is None:  # A name in a module, and not a module.
                break
            paths = list(spec.submodule_search_locations or [])
            if spec.origin is not None:
                self.file(spec.origin, ".".join(parts[: depth if paths else depth - 1]))
        if not unconditional:
            self._past_torch = past_torch

    def _follow(
        self, node: ast.Import | ast.ImportFrom, package: str, *, unconditional: bool
    ) -> None:
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: len(package.split(".")) + 1 - node.level]
            base = ".".join(filter(None, [*(parents if node.level else []), node.module]))
            names = [f"{base}.{name}" for name in names]
        for name in names:
            self.module(name, unconditional=unconditional)

    def _mark_unknown(self) -> None:
        self.imports_unread_code = self.has_unknown_code = True
        self.safe &= self._past_torch


def _may_configure(statement: ast.stmt) -> bool:
    """Whether it could change the environment or what ``import torch`` finds."""
    nodes = list(ast.walk(statement))
    read: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, ast.Subscript | ast.Attribute) and _only_reads(node):
            read.add(node.value)
        elif isinstance(node, ast.Compare):
            read.update(node.comparators)
    for node in nodes:
        if isinstance(node, ast.alias) and node.name in ("environ", *_RISKY_NAMES):
            return True
        name = getattr(node, "attr", None) or getattr(node, "id", None)
        if name == "environ" and node not in read:
            return True
        if name in _RISKY_NAMES and not (name == "eval" and isinstance(node, ast.Attribute)):
            return True
        if name in ("path", "modules") and getattr(getattr(node, "value", None), "id", "") == "sys":
            return True
    return False


def _only_reads(node: ast.Subscript | ast.Attribute) -> bool:
    return node.attr in _READS if isinstance(node, ast.Attribute) else type(node.ctx) is ast.Load
