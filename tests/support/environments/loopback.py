"""A network that has only loopback."""

import os
import sys

from support.needs import need_namespaces, need_program
from support.runs import ROOT

_OF_CLOUDS = "AWS_", "AZURE_", "GOOGLE_", "CLOUDSDK_", "GCE_"


def without_credentials(environment):
    """With these changes no client gets the user's credentials, or asks an instance's metadata."""
    theirs = [n for n in environment if n.startswith(_OF_CLOUDS) or "_proxy" in n.lower()]
    return dict.fromkeys(theirs) | {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AZURE_TOKEN_CREDENTIALS": "AzureCliCredential",
        "NO_GCE_CHECK": "true",
    }


class Loopback:
    """A child process holds the namespace, so it vanishes even if the test is killed."""

    def __init__(self, lab):
        need_namespaces("--net")
        self.lifeline, self._our_end = os.pipe()  # A read blocks until the test closes it or dies.
        line = f"{need_program('ip', 'iproute2')} link set lo up && echo isolated && exec cat"
        self._holder = lab.spawn("unshare", "--net", "sh", "-c", line, stdin=self.lifeline)
        self._holder.wait_for("isolated")
        self.enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
        self._lab = lab
        self.environment = without_credentials(lab.environment)

    def check(self, file, *arguments, env=None):
        """Runs the tests in that file inside the network."""
        flags = "-q", "--tb=short", "--disable-plugin-autoload", "-ptimeout", "-pno:cacheprovider"
        place = f"--confcutdir={file.parent}", f"--basetemp={self._lab.folder / 'inside'}"
        command = *self.enter, sys.executable, "-m", "pytest", *flags, *place, file, *arguments
        variables = self.environment | (env or {}) | {"ONLY_LOOPBACK": "1"}
        run = self._lab.spawn(*command, env=variables, cwd=ROOT)
        run.process.wait()
        run.exits()

    def close(self):
        os.close(self.lifeline)
        os.close(self._our_end)
        self._holder.exits()
