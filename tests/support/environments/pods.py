"""The example's Job, with the test as its controller and its kubelet.

A pod is the manifest's command as PID 1 of its own namespaces, with an address of its own.
"""

import os
import shlex
import signal
import sys

import yaml

from support.environments.cluster import Hosts
from support.needs import need_namespaces
from support.runs import ROOT, wait_until


def manifests():
    documents = yaml.safe_load_all((ROOT / "examples/kubernetes/job.yaml").read_text())
    return {document["kind"]: document for document in documents}


class IndexedJob:
    def __init__(self, lab):
        need_namespaces("--mount", "--uts", "--pid", "--fork")
        self.lab = lab
        job = manifests()["Job"]
        self.name, self.spec = job["metadata"]["name"], job["spec"]
        self.pod = self.spec["template"]["spec"]
        (self.container,) = self.pod["containers"]
        self._free = list("abcdef")
        self._hosts = Hosts(self._free)
        self._records = {}
        self._own_records = {}
        lab.run_dir = lab.folder / "runs" / self.name
        lab.run_dir.parent.mkdir()
        (lab.folder / "nsswitch.conf").write_text("hosts: files\n")

    def close(self):
        self._hosts.close()

    def drop_flag(self, flag):
        command = self.container["command"]
        self.container["command"] = [word for word in command if not word.startswith(flag)]

    def start(self, index, *args, published=True, name=None, env=None):
        """``args`` take the place of the container's. The pod's working folder is its own."""
        place, name = self._free.pop(0), name or f"{self.name}-{index}"
        subdomain = self.pod.get("subdomain")
        full_name = f"{name}.{subdomain}.default.svc.cluster.local {name}.{subdomain}"
        record = f"{Hosts.address(place)} {full_name if subdomain else ''} {name}\n"
        hosts_file = self.lab.folder / f"hosts-{place}"
        hosts_file.write_text("")
        self._own_records[hosts_file] = record
        self.publish(name if published else None, record)
        volume = self.container["volumeMounts"][0]["mountPath"]
        setup = [
            ["hostname", name],
            ["mount", "--bind", hosts_file, "/etc/hosts"],
            ["mount", "--bind", self.lab.folder / "nsswitch.conf", "/etc/nsswitch.conf"],
            ["mount", "-t", "tmpfs", "pod", "/mnt"],
            ["mkdir", "/mnt/app", volume],
            ["mount", "--bind", self.lab.run_dir.parent, volume],
            ["ln", "-s", ROOT / "examples", "/mnt/app/examples"],
            ["cd", "/mnt/app"],
            ["exec", *self.container["command"], *(args or self.container["args"])],
        ]
        variables = {
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "JOB_COMPLETION_INDEX": None if index is None else str(index),
            "OMP_NUM_THREADS": "1",
            "OUTLAST_TOKEN": None,
            "HOME": "/mnt/app",
            "NODE": place,
        }
        for variable in self.container["env"]:
            variables[variable["name"]] = str(variable["valueFrom"]["secretKeyRef"])
        pod = self.lab.spawn(
            *self._hosts.enter(place),
            *("unshare", "--uts", "--pid", "--mount-proc", "--kill-child", "bash", "-ec"),
            "\n".join(shlex.join(map(str, line)) for line in setup),
            env=variables | (env or {}),
        )
        pod.dns = name, record
        return pod

    def publish(self, name, record):
        """What the cluster's DNS would answer goes into each pod's hosts file, in one write."""
        if name is not None:
            self._records[name] = record
        for path, own in self._own_records.items():
            text = "".join(["127.0.0.1 localhost\n", own, *self._records.values()])
            with path.open("r+") as file:
                file.write(text.ljust(1023) + "\n")

    def main_process(self, pod):
        return wait_until(pod.descendants, "the pod's first process")[0]

    def evict(self, pod):
        self.main_process(pod).send_signal(signal.SIGTERM)

    def action(self, exit_code):
        """What the failure policy does about a pod that exited so."""
        for rule in self.spec["podFailurePolicy"]["rules"]:
            codes = rule.get("onExitCodes")
            if codes and (exit_code in codes["values"]) == (codes["operator"] == "In"):
                assert codes["containerName"] == self.container["name"]
                return rule["action"]
        return "Count"
