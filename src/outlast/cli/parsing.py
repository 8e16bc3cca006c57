"""The argument parser of the commands that take no script."""

import argparse
from typing import Any, NoReturn

from outlast.errors import UsageError
from outlast.platforms.command_line import scan, values  # noqa: F401


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, and raises ``UsageError`` instead of exiting."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")
