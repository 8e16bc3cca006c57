"""A real Kubernetes API server and Job controller, in a network of only loopback.

The test is the scheduler and the kubelet: it runs the pods that the controller makes, and reports
how they end. ``.ci/install-servers kubernetes`` installs the programs.
"""

import json
import subprocess

from support.environments.loopback import Loopback
from support.environments.object_stores import SERVERS
from support.needs import need, need_program
from support.runs import wait_until

_BIN = SERVERS / "kubernetes/bin"
_ETCD, _API = "http://127.0.0.1:2379", "https://127.0.0.1:6443"
_CLIENT = {
    "current-context": "test",
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    "clusters": [{"name": "test", "cluster": {"server": _API, "insecure-skip-tls-verify": True}}],
    "users": [{"name": "test", "user": {"token": "dummy"}}],
}


class ControlPlane:
    def __init__(self, lab):
        need((_BIN / "kube-apiserver").exists(), "`.ci/install-servers kubernetes`")
        etcd, openssl = need_program("etcd", "etcd-server"), need_program("openssl", "openssl")
        self._lab, self._network, self._servers = lab, Loopback(lab), []
        self._config = lab.script(json.dumps(_CLIENT), "kubeconfig")
        tokens = lab.script("dummy,test,test,system:masters\n", "tokens.csv")
        lab.spawn(openssl, "genrsa", "-out", key := lab.folder / "accounts.key").exits()
        self._serve(etcd, "--listen-client-urls", _ETCD, "--advertise-client-urls", _ETCD)
        self._serve(
            _BIN / "kube-apiserver",
            f"--etcd-servers={_ETCD}",
            f"--cert-dir={lab.folder / 'certificates'}",
            f"--token-auth-file={tokens}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={_API}",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            "--endpoint-reconciler-type=none",  # It refuses an address on loopback.
        )
        wait_until(lambda: self._call("get", "--raw=/readyz").returncode == 0, lab.consoles)
        self._serve(
            _BIN / "kube-controller-manager",
            f"--kubeconfig={self._config}",
            *("--controllers=job,serviceaccount", "--leader-elect=false", "--secure-port=0"),
        )
        wait_until(
            lambda: self._call("get", "serviceaccount/default").returncode == 0, lab.consoles
        )

    def kubectl(self, *arguments, document=None):
        done = self._call(*arguments, input=document and json.dumps(document))
        assert done.returncode == 0, done.stderr
        assert "Warning" not in done.stderr
        return done.stdout

    def get(self, what):
        return json.loads(self.kubectl("get", what, "--output=json"))

    def post(self, pod, subresource, api_version, **fields):
        name = pod["metadata"]["name"]
        document = {"apiVersion": api_version, "kind": subresource.title(), **fields}
        path = f"--raw=/api/v1/namespaces/default/pods/{name}/{subresource}"
        self.kubectl("create", path, "-f-", document=document | {"metadata": {"name": name}})

    def schedule(self):
        """Waits for a new pod, marks it as running, and returns it."""
        pending = wait_until(
            lambda: [p for p in self.get("pods")["items"] if p["status"]["phase"] == "Pending"],
            self._lab.consoles,
        )
        self.post(pending[0], "binding", "v1", target={"kind": "Node", "name": "node"})
        self._set_status(pending[0], {"phase": "Running"})
        return pending[0]

    def await_deletion(self, pod):
        """Returns the seconds that the kubelet would leave between SIGTERM and SIGKILL."""
        name = f"pod/{pod['metadata']['name']}"
        return wait_until(
            lambda: self.get(name)["metadata"].get("deletionGracePeriodSeconds"), "the deletion"
        )

    def report_exit(self, pod, code):
        (container,) = pod["spec"]["containers"]
        ended = {"name": container["name"], "state": {"terminated": {"exitCode": code}}}
        phase = "Failed" if code else "Succeeded"
        self._set_status(pod, {"phase": phase, "containerStatuses": [ended]})

    def await_condition(self, job, condition):
        """Returns the Job's status."""
        self.kubectl("wait", f"job/{job}", f"--for=condition={condition}", "--timeout=150s")
        return self.get(f"job/{job}")["status"]

    def close(self):
        for server in self._servers:
            server.process.kill()
            server.process.wait()
        self._network.close()

    def _set_status(self, pod, status):
        name, patch = pod["metadata"]["name"], json.dumps({"status": status})
        self.kubectl("patch", "pod", name, "--subresource=status", "--type=merge", "-p", patch)

    def _serve(self, *command):
        network = self._network
        self._servers.append(self._lab.spawn(*network.enter, *command, env=network.environment))

    def _call(self, *arguments, **options):
        command = *self._network.enter, _BIN / "kubectl", f"--kubeconfig={self._config}", *arguments
        return subprocess.run(
            command, capture_output=True, text=True, env=self._lab.environment, **options
        )
