"""What ``outlast.verify`` returns. These names and their fields are public."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One thing that is wrong. ``message`` says it of ``file``, as in "is missing"."""

    file: str
    message: str
    tensor: str | None = None

    def __str__(self) -> str:
        return f"{self.file} {self.message}" + (f" (in {self.tensor})" if self.tensor else "")


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The verdict on the checkpoint at ``path``. ``format`` is None if that is no checkpoint."""

    path: str
    format: str | None
    step: int | None = None
    shards: tuple[str, ...] = ()  # The files that hold its data, relative to ``path``.
    size_bytes: int = 0
    problems: tuple[Problem, ...] = ()
    warnings: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()
    unchecked_files: tuple[str, ...] = ()  # Whole paths. A folder ends in a slash.
    newest_good: str | None = None
    checkpoints: tuple["Verification", ...] = ()  # With ``all``: each one's, newest first.

    @property
    def good(self) -> bool:
        return self.exit_code == 0

    @property
    def exit_code(self) -> int:
        """0 good, 1 damaged or incomplete, 2 not a checkpoint."""
        return 2 if self.format is None else 1 if self.problems else 0

    def __bool__(self) -> bool:
        return self.good
