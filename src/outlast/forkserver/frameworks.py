"""Notices the training frameworks that a script imports, and hands them to the integrations."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType

from outlast.forkserver import import_hooks

# The integrations depend on this package, so they are named as a plugin is, and loaded on demand.
_PLUGIN = "outlast.integrations.attach"
_FUNCTIONS = {
    "transformers.trainer": "to_transformers",
    "lightning.pytorch.trainer.trainer": "to_lightning",
    "pytorch_lightning.trainer.trainer": "to_lightning",
    "accelerate.accelerator": "to_accelerate",
}


def load_plugin() -> ModuleType:
    return importlib.import_module(_PLUGIN)


def watch(*, attach: bool) -> None:
    """Covers the modules that are preloaded, and those that are imported later."""

    def hand_over(module: ModuleType) -> None:
        getattr(load_plugin(), _FUNCTIONS[module.__name__])(module, attach=attach)

    @contextlib.contextmanager
    def around(module: ModuleType) -> Iterator[None]:
        yield
        hand_over(module)

    for name in _FUNCTIONS.keys() & sys.modules.keys():
        hand_over(sys.modules[name])
    import_hooks.watch(_FUNCTIONS.__contains__, around)


def compile_script(source: bytes, path: str, main: ModuleType, *, attach: bool) -> CodeType:
    if not attach or b"backward" not in source:
        return compile(source, path, "exec", dont_inherit=True)
    code: CodeType = load_plugin().compile_script(source, path, main)
    return code


def warn_if_unused() -> None:
    """Call it when a script has ended well under ``--attach``."""
    load_plugin().warn_if_unused()
