"""All that the head has learned, and what it concludes."""

from typing import Literal

import msgspec

from outlast.doctor.messages import ChangeSeen, FolderUse, Machine, Reach, Trial
from outlast.protocol.health import QuarantineEntry
from outlast.protocol.values import Value


class NodeRecord(msgspec.Struct, omit_defaults=True):
    name: str
    machine: Machine
    folder: FolderUse | None = None
    change: ChangeSeen | None = None
    reaches: list[Reach] = []
    trials: list[Trial] = []
    lost: str = ""  # Why it stopped answering.


class FolderRecord(msgspec.Struct, omit_defaults=True):
    location: str
    chosen: bool = True  # Otherwise each launch would make a new folder there.
    file_system: str = ""
    free_bytes: int | None = None
    live_run: str = ""
    quarantine: list[QuarantineEntry] = []
    problem: str = ""
    unseen_nodes: list[int] = []  # The head does not see what these have written.
    left_behind: str = ""


class Record(msgspec.Struct, omit_defaults=True):
    folder: FolderRecord
    nodes: list[NodeRecord] = []
    tried_peers: bool = False
    meeting_problem: str = ""  # Why this node has met no head.
    refused: list[str] = []  # The addresses of nodes that disagreed with the head.
    undescribed: dict[str, str] = {}  # Why, by address, nodes were lost before they had a record.
    cannot_save: str = ""


class Finding(Value):
    """With a problem, the job cannot run as it was given. With a warning, it runs less well."""

    level: Literal["ok", "warning", "problem"]
    topic: Literal["nodes", "network", "torch", "gpus", "memory", "folder"]
    text: str
    advice: str = ""
    nodes: list[str] = []
