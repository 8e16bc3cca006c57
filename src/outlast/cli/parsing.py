"""The argument parser of the commands that take no script."""

import argparse
from typing import Any, NoReturn

from outlast.errors import UsageError


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, and raises ``UsageError`` instead of exiting."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")
