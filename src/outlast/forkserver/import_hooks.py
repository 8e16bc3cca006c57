"""Runs code around the imports that a script makes, without importing anything for it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from importlib.machinery import SourcelessFileLoader as BytecodeFileLoader
from types import ModuleType

Around = Callable[[ModuleType], AbstractContextManager[None]]


def watch(wants: Callable[[str], bool], around: Around) -> None:
    """From now on, a module whose name is wanted is executed inside ``around(module)``."""
    sys.meta_path.insert(0, _Finder(wants, around))


class _Finder:
    def __init__(self, wants: Callable[[str], bool], around: Around) -> None:
        self._wants, self._around = wants, around

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._wants(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(
            filter(None, (finder.find_spec(name, path, target) for finder in finders)), None
        )
        loader = spec and spec.loader
        # Each of these loaders serves one module, so a change to it affects no other.
        if isinstance(loader, SourceFileLoader | BytecodeFileLoader | ExtensionFileLoader):
            execute, attributes = loader.exec_module, vars(loader)

            def exec_module(module: ModuleType) -> None:
                attributes.pop("exec_module", None)
                with self._around(module):
                    execute(module)

            attributes["exec_module"] = exec_module
        return spec
