"""Records a launch's command, and compares it with earlier launches in the same run folder."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator

import msgspec
import xxhash

from outlast.checkpoints.journal.log import Journal
from outlast.checkpoints.journal.records import LaunchCommand

_HIDDEN = "***"
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|KEY)(_|$)")
_SECRET_ARGUMENT = re.compile(
    r"(^-*|\.|(hf|hub|auth|access|api|wandb)[-_.]?)token$|(api|access|secret|wandb)[-_.]?key$"
    r"|(secret|password|passwd)$",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 8
# These say where a command runs, and not what it trains.
_PLACEMENT = re.compile(
    r"-*(node|machine|local)[-_]rank|-*(master|main[-_]process)[-_](addr|ip|port)|-*nnodes"
    r"|-*nproc[-_]per[-_]node|-*world[-_]size|-*num[-_](nodes|processes|machines|gpus)"
    r"|-*rdzv[-_](endpoint|id)|-*(trainer\.)?(devices|num_nodes)"
)
_POSITIONAL = ""
_LARGEST_SCRIPT_BYTES = 16 * 2**20


def describe(command: list[str], settings: dict[str, str], *, module: bool) -> LaunchCommand:
    """Masks secrets, so they are never stored and a new token does not count as a change."""
    program, path, digest = command[0], "", ""
    with contextlib.suppress(OSError):
        if not module and os.path.exists(program):
            path = os.path.realpath(program)
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SCRIPT_BYTES:
            with open(path, "rb") as file:
                digest = xxhash.xxh3_64_hexdigest(file.read())
    directory = ""
    with contextlib.suppress(OSError):
        directory = os.getcwd()
    arguments: dict[str, list[str]] = {}
    for name, value in _named(command[1:]):
        values = arguments.setdefault(_storable(name), [])
        if value is not None:
            values.append(_HIDDEN if _SECRET_ARGUMENT.search(name) else _storable(_masked(value)))
    return LaunchCommand(
        program=_storable(program),
        path=_storable(path),
        digest=digest,
        arguments=arguments,
        settings={flag: _storable(text) for flag, text in settings.items()},
        directory=_storable(directory),
    )


def with_run_dir(recipe: LaunchCommand, run_dir: str) -> LaunchCommand:
    return msgspec.structs.replace(recipe, run_dir=_storable(run_dir))


def _named(words: list[str]) -> Iterator[tuple[str, str | None]]:
    """Each word with the flag that it follows. ``--lr 1``, ``--lr=1`` and ``lr=1`` are all read."""
    flag = _POSITIONAL
    for word in words:
        if pair := re.fullmatch(r"([-+]*[A-Za-z][-\w./]*)=(.*)", word, re.DOTALL):
            yield pair[1], pair[2]
            flag = _POSITIONAL
        elif re.fullmatch(r"--?[A-Za-z][-\w.]*", word):
            yield (flag := word), None
        else:
            yield flag, word


def _masked(value: str) -> str:
    for name, secret in os.environ.items():
        if len(secret) >= _SHORTEST_SECRET and _SECRET_VARIABLE.search(name.upper()):
            value = value.replace(secret, _HIDDEN)
    return re.sub(r"(://[^/:@\s]*:)[^/@\s]+@", rf"\1{_HIDDEN}@", value)


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def refusal(journal: Journal, ours: LaunchCommand, *, by_arguments: bool = True) -> str | None:
    """Why this command may not run in a folder whose run has finished."""
    if not journal.has_finished or not journal.finishing_commands or ours.is_function:
        return None
    if not by_arguments and any(
        _is_same_program(theirs, ours) for theirs in journal.finishing_commands
    ):
        return None
    differences = [_command_differences(theirs, ours) for theirs in journal.finishing_commands]
    if not all(differences):
        return None
    return (
        f"{ours.run_dir} holds the finished run of another command: {'; '.join(differences[-1])}."
        " Choose another --run-dir, or add --reopen to train on from that run's checkpoint."
    )


def finished_message(journal: Journal, ours: LaunchCommand) -> str:
    """What to say in place of running an ``@elastic`` script again."""
    text = f"the run in {ours.run_dir} has finished; --reopen trains on"
    if not journal.finishing_commands:
        return f"{text}. It recorded no command, so this one may be another; it was not run"
    if _was_edited(journal.finishing_commands[-1], ours):
        return f"{text}. {ours.program} has changed since, and was not run"
    return text


def resume_warnings(journal: Journal, ours: LaunchCommand) -> list[str]:
    """Says how this launch differs from the one that made the run's first checkpoint."""
    first = journal.first_recipe
    if first is None:
        return []
    command = _command_differences(first, ours)
    if _was_edited(first, ours):
        command.append(f"{ours.program} has been edited")
    settings = [
        f"{flag} was {first.settings.get(flag, 'unset')} and is {ours.settings.get(flag, 'unset')}"
        for flag in first.settings | ours.settings
        if first.settings.get(flag) != ours.settings.get(flag)
    ]
    warnings = []
    if command:
        warnings.append(
            f"the command is not the one that the run began with: {'; '.join(command)}. The new"
            " one runs, but whatever the checkpoint holds comes from the checkpoint"
        )
    if settings:
        warnings.append(f"since the run began, {'; '.join(settings)}. The new settings hold")
    return warnings


def _command_differences(theirs: LaunchCommand, ours: LaunchCommand) -> list[str]:
    if not _is_same_program(theirs, ours):
        what = "function" if ours.is_function else "script"
        return [
            f"the {what} was {theirs.path or theirs.program} and is {ours.path or ours.program}"
        ]
    differences = []
    for name in theirs.arguments | ours.arguments:
        before, after = theirs.arguments.get(name), ours.arguments.get(name)
        if _PLACEMENT.fullmatch(name) or _are_same_values(theirs, before, ours, after):
            continue
        what = name if name != _POSITIONAL else "the positional argument"
        differences.append(f"{what} was {_shown(before)} and is {_shown(after)}")
    return differences


def _is_same_program(theirs: LaunchCommand, ours: LaunchCommand) -> bool:
    """A script may have been edited, moved or copied."""
    if not (theirs.path and ours.path):
        return os.path.basename(theirs.program) == os.path.basename(ours.program)
    if theirs.path == ours.path or (ours.digest and theirs.digest == ours.digest):
        return True
    same_name = os.path.basename(theirs.path) == os.path.basename(ours.path)
    return same_name and not os.path.exists(theirs.path)


def _was_edited(theirs: LaunchCommand, ours: LaunchCommand) -> bool:
    return theirs.digest != ours.digest and _is_same_program(theirs, ours)


def _are_same_values(
    theirs: LaunchCommand, before: list[str] | None, ours: LaunchCommand, after: list[str] | None
) -> bool:
    if before is None or after is None or len(before) != len(after):
        return False
    pairs = zip(before, after, strict=True)
    return all(
        _interpretations(theirs, one) & _interpretations(ours, other) for one, other in pairs
    )


def _interpretations(recipe: LaunchCommand, value: str) -> set[tuple[str, str]]:
    """What a value may stand for. A path changes with the working folder, or if the run moves."""
    path = os.path.normpath(os.path.join(recipe.directory, value))
    meanings = {("text", value), ("path", path)}
    for anchor, folder in (("run", recipe.run_dir), ("script", os.path.dirname(recipe.path))):
        if folder and f"{path}/".startswith(f"{folder}/"):
            meanings.add((anchor, path.removeprefix(folder)))
    return meanings


def _shown(values: list[str] | None) -> str:
    text = "absent" if values is None else shlex.join(values) or "given"
    return text if len(text) <= 200 else f"{text[:200]}..."
