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
    explicit: set[str]  # Set by the user, as a flag or a variable. Never overridden.
    command: list[str]
    build: Callable[[dict[str, Any]], Launch]

    @property
    def is_single_node(self) -> bool:
        """Whether the flags ask for a job of this node only."""
        values = self.values
        if values.get("standalone") or "nnodes" in self.explicit:
            return bool(values.get("standalone") or values["nnodes"] == (1, 1))
        endpoint = values.get("rdzv_endpoint")
        host = endpoint[0] if endpoint else "master_addr" in self.explicit and values["master_addr"]
        return bool(values["bare"] or (host and is_loopback(host)))

    @property
    def has_endpoint(self) -> bool:
        return bool(self.explicit & {"rdzv_endpoint", "master_addr", "master", "ips"}) or str(
            self.values.get("rdzv_backend")
        ).startswith("etcd")

    def set_default(self, key: str, value: Any) -> None:
        if key in self.values and key not in self.explicit:
            self.values[key] = value

    def set_default_rank(self, rank: int) -> None:
        """The rank has an effect only in a job of fixed size."""
        min_nodes, max_nodes = self.values["nnodes"]
        self.set_default("node_rank", rank)
        if min_nodes == max_nodes:
            self.set_default("rank", rank)

    def launch(self) -> Launch:
        return self.build(self.values)

    def launch_at(self, head: str, port: int, *, is_head: bool) -> Launch:
        """Builds the launch with its rendezvous at ``head``, for flags that give no endpoint."""
        port_named = "master_port" in self.explicit
        port = self.values["master_port"] if port_named else port
        self.set_default("master", (False, head, port))
        if self.values.get("rdzv_backend") == "static":
            self.values |= {"master_addr": head, "master_port": port}
        else:
            self.set_default("rdzv_endpoint", (head, port))
        launch = self.launch()
        configured = launch.rendezvous.is_host
        return with_rendezvous(
            launch, is_host=is_head if configured is None else configured, lends_port=port_named
        )


def with_rendezvous(launch: Launch, **rendezvous: Any) -> Launch:
    changed = dataclasses.replace(launch.rendezvous, **rendezvous)
    return dataclasses.replace(launch, rendezvous=changed)
