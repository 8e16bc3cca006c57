"""The flags of ``outlast run``, for a scheduler to fill in those that the user left out."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from outlast.agent.launch import Launch
from outlast.protocol.addresses import is_loopback


@dataclass
class LaunchRequest:
    values: dict[str, Any]
    named: set[str]  # On the command line or in a variable. Nothing overrides these.
    command: list[str]
    build: Callable[[dict[str, Any]], Launch]

    @property
    def alone(self) -> bool:
        """Whether the flags ask for a job of this node only."""
        values = self.values
        if values.get("standalone") or "nnodes" in self.named:
            return bool(values.get("standalone") or values["nnodes"] == (1, 1))
        endpoint = values.get("rdzv_endpoint")
        host = endpoint[0] if endpoint else "master_addr" in self.named and values["master_addr"]
        return bool(values["bare"] or (host and is_loopback(host)))

    @property
    def names_head(self) -> bool:
        return bool(self.named & {"rdzv_endpoint", "master_addr", "master", "ips"}) or str(
            self.values.get("rdzv_backend")
        ).startswith("etcd")

    def imply(self, key: str, value: Any) -> None:
        if key in self.values and key not in self.named:
            self.values[key] = value

    def imply_rank(self, rank: int) -> None:
        """It counts only in a job of fixed size."""
        least, most = self.values["nnodes"]
        self.imply("node_rank", rank)
        if least == most:
            self.imply("rank", rank)

    def launch(self) -> Launch:
        return self.build(self.values)

    def launch_at(self, head: str, port: int, *, is_head: bool) -> Launch:
        """For flags that name no head."""
        port_named = "master_port" in self.named
        port = self.values["master_port"] if port_named else port
        self.imply("master", (False, head, port))
        if self.values.get("rdzv_backend") == "static":
            self.values |= {"master_addr": head, "master_port": port}
        else:
            self.imply("rdzv_endpoint", (head, port))
        launch = self.launch()
        told = launch.rendezvous.is_host
        return with_rendezvous(
            launch, is_host=is_head if told is None else told, lends_port=port_named
        )


def with_rendezvous(launch: Launch, **rendezvous: Any) -> Launch:
    changed = dataclasses.replace(launch.rendezvous, **rendezvous)
    return dataclasses.replace(launch, rendezvous=changed)
