"""One callback for each framework: it saves at a stop, marks progress, reports and resumes.

The names in ``__all__`` are public, and the submodules internal. Each callback imports its
framework on first use, so importing this package imports none.
"""

from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING

from outlast.system import requirements as _requirements

if TYPE_CHECKING:
    from outlast.integrations.hugging_face import HuggingFaceCallback
    from outlast.integrations.lightning import LightningCallback

__all__ = ["HuggingFaceCallback", "LightningCallback"]

_HOMES = {
    "HuggingFaceCallback": ("hugging_face", ["transformers"]),
    "LightningCallback": ("lightning", ["lightning", "pytorch_lightning"]),
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home, packages = _HOMES[name]
    framework = next(filter(_find_spec, packages), packages[0])
    _requirements.require_installed(name, framework, *_requirements.TORCH_EXTRA)
    value = globals()[name] = getattr(_import_module(f"{__name__}.{home}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
