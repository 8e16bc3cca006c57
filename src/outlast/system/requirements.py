"""The optional packages that parts of Outlast need, and the oldest releases that will do."""

import importlib
import importlib.util
import re

from outlast.errors import UsageError

# `make test-oldest` tests the frameworks at these.
OLDEST = {
    "torch": "2.9.1",
    "transformers": "4.57.1",
    "accelerate": "1.3.0",
    "lightning": "2.5.0",
    "pytorch_lightning": "2.5.0",
}
TORCH_EXTRA = ("torch", "numpy")


class MissingPackage(UsageError, ModuleNotFoundError):
    """A restart cannot help, and a script may catch it as any failed import."""


def require_installed(user: str, *packages: str) -> None:
    """Raises unless the packages are installed, without importing them. ``user`` needs them."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        error = MissingPackage(
            f"{user} needs {' and '.join(missing)}, which {'are' if missing[1:] else 'is'} not"
            f" installed: pip install {' '.join(missing)}"
        )
        error.name = missing[0]
        raise error


def require_supported(user: str, *packages: str) -> None:
    """Also checks versions. That takes an import: metadata may describe another copy."""
    require_installed(user, *packages)
    for name in filter(OLDEST.__contains__, packages):
        found, oldest = importlib.import_module(name).__version__, OLDEST[name]
        if _release(found) < _release(oldest):
            raise UsageError(
                f"{user} needs {name} {oldest} or newer, and this is {found}:"
                f" pip install '{name}>={oldest}'"
            )


def _release(version: str) -> list[int]:
    """A build such as ``2.10.0a0+git1f2e`` counts as the release that it leads to."""
    return [int(number) for number in re.findall(r"\d+", str(version))[:3]]
