"""Asks a live run for its workers' stacks, through its folder."""

import secrets
import time

from outlast.checkpoints import checksummed
from outlast.checkpoints.journal.log import Journal
from outlast.coordinator import mailbox
from outlast.core.telemetry.stacks import PATIENCE_S
from outlast.errors import OutlastError, describe
from outlast.protocol.values import Stack

_TIMEOUT_S = PATIENCE_S + 15


def ask(journal: Journal) -> list[Stack]:
    assert journal.leader is not None
    storage, name = journal.storage, secrets.token_hex(8)
    reply, deadline = mailbox.reply_path(name), time.monotonic() + _TIMEOUT_S
    to_remove = [reply]
    try:
        to_remove.append(mailbox.post(storage, journal.leader.launch, mailbox.StacksRequest(name)))
        while not storage.exists(reply):
            if time.monotonic() > deadline:
                raise OutlastError(f"--stacks: the coordinator gave no answer in {_TIMEOUT_S:g} s")
            time.sleep(mailbox.poll_interval_s(storage) / 10)
        stacks: list[Stack] = checksummed.decode(storage.read(reply), list[Stack], reply)
        return stacks
    except OSError as error:
        raise OutlastError(f"--stacks must write to the run's folder: {describe(error)}") from None
    finally:
        for path in to_remove:
            mailbox.withdraw(storage, path)
