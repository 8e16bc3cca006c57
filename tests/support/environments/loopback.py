"""A network that has only loopback."""

import os

from support.needs import need_namespaces, need_program


class Loopback:
    """A child process holds the namespace, so it vanishes even if the test is killed."""

    def __init__(self, lab):
        need_namespaces("--net")
        self.lifeline, self._our_end = os.pipe()  # A read blocks until the test closes it or dies.
        line = f"{need_program('ip', 'iproute2')} link set lo up && echo isolated && exec cat"
        self._holder = lab.spawn("unshare", "--net", "sh", "-c", line, stdin=self.lifeline)
        self._holder.wait_for("isolated")
        self.enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
        self.environment = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
        } | {name: None for name in lab.environment if name.lower().endswith("_proxy")}

    def close(self):
        os.close(self.lifeline)
        os.close(self._our_end)
        self._holder.exits()
