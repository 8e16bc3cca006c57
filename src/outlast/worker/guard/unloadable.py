"""Names the sample that an error of the dataset is about.

The name travels as a note on the script's own exception. So that keeps its type, and the note gets
through from a loader process, whose exceptions torch passes on as text.
"""

import errno
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from outlast.worker.guard import memory

_NOTE = re.compile(r"^Outlast cannot (?:load|collate) samples? ([\d, ]+): (.*)$", re.MULTILINE)
_OF_THE_NETWORK = re.compile("Connection|Timeout")
_OF_THE_MACHINE = errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOTCONN
_MAX_DETAIL = 200
_MAX_SEARCHED = 256  # Leaving out each sample in turn takes quadratic time.


class Unloadable(NamedTuple):
    samples: tuple[int, ...]
    detail: str


def blame(error: Exception, verb: str, samples: Sequence[int]) -> None:
    """An error that says nothing about the sample, such as a timeout, is noted in other words."""
    named = f"sample{'s' * (len(samples) > 1)} {', '.join(map(str, samples))}"
    if is_passing(error):
        error.add_note(f"Outlast was loading {named}")
    elif find(error) is None:
        error.add_note(f"Outlast cannot {verb} {named}: {summary(error)}")


def find(error: BaseException) -> Unloadable | None:
    if match := _NOTE.search("".join(traceback.format_exception_only(error))):
        return Unloadable(tuple(map(int, match[1].split(","))), match[2])
    return None


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:_MAX_DETAIL]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def collated(collate: Callable[[list[Any]], Any], items: list[Any], samples: Sequence[int]) -> Any:
    """``collate(items)``, whose error gets the samples that cause it, or else all of them."""
    try:
        return collate(items)
    except Exception as error:
        culprits = [] if is_passing(error) else find_culprits(collate, items)
        blame(error, "collate", [samples[at] for at in culprits] or samples)
        raise


def find_culprits(collate: Callable[[list[Any]], Any], items: list[Any]) -> list[int]:
    """Those that fail alone, or else the odd one out."""

    def fails(some: list[Any]) -> bool:
        try:
            collate(some)
        except Exception:
            return True
        return False

    places = range(len(items))
    if (alone := [at for at in places if fails([items[at]])]) or len(items) > _MAX_SEARCHED:
        return alone
    return [at for at in places if not fails(items[:at] + items[at + 1 :])]


def is_passing(error: Exception) -> bool:
    """Libraries have network errors of their own, which are known only by their names."""
    return (
        any(_OF_THE_NETWORK.search(kind.__name__) for kind in type(error).__mro__)
        or (isinstance(error, OSError) and error.errno in _OF_THE_MACHINE)
        or memory.is_out_of_memory(error)
    )
