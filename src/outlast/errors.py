"""The exceptions that users can meet, and words for those of the system."""


class OutlastError(Exception):
    """The base of Outlast's errors. Its text is meant to be shown without a traceback."""


class UsageError(OutlastError, ValueError):
    """A flag or an argument is wrong. Trying again cannot help."""


class StateError(UsageError, TypeError):
    """A field of a ``State`` cannot be saved, or a checkpoint does not fit the ``State``."""


class UnfitSize(StateError):
    """The script, or the state that it resumes, cannot be laid out on this number of workers."""


class NotInRun(OutlastError, RuntimeError):
    """A function of ``outlast.train`` was called where there is no run to report to."""


class CheckpointError(OutlastError):
    """A checkpoint or a run folder is absent, damaged or unreadable."""


class Unreadable(CheckpointError):
    """Storage fails to read a checkpoint that may be good. That is no reason to pass it over."""


class JoinTimeout(OutlastError, TimeoutError):
    """Too few nodes or workers came within ``--join-timeout``."""


class Interruption(BaseException):
    """Unwinds an ``@elastic`` function. ``except Exception`` lets it pass, as it must."""


class Regroup(Interruption):
    """The workers are forming a new group; the function will be entered again."""


class StartOver(Interruption):
    """The first step is made again in the same group, from other first weights."""


class Stop(Interruption, SystemExit):
    """The run, or this node, stops with work left. Uncaught, it exits the worker with 75."""

    def __init__(self, code: int = 75) -> None:
        super().__init__(code)
        self.code = code


def describe(error: OSError) -> str:
    """An ``OSError`` as a user should read it."""
    if error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    return error.strerror or str(error) or type(error).__name__
