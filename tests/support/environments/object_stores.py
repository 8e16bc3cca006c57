"""Real servers for S3 and Azure, each with the bucket ``runs``, in a network of only loopback.

The one for S3 also stands in for GCS, behind the proxy. The emulators of GCS serve its JSON API,
and obstore needs the XML API's uploads, conditions and deletions.

``.ci/install-servers`` puts them into ``.servers``. ``TEST_SERVERS`` names another such folder.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from support.environments import proxy
from support.environments.loopback import Loopback
from support.needs import need
from support.runs import ROOT, free_port, read_lines

SERVERS = Path(os.environ.get("TEST_SERVERS", ROOT / ".servers"))
AZURE_ACCOUNT, AZURE_KEY = "account", "ZHVtbXk="

_MAKE_BUCKET = """
    import sys, time, botocore.session
    client = botocore.session.Session().create_client("s3", endpoint_url=sys.argv[1])
    for _ in range(600):  # The gateway listens before the volumes are there.
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket="runs")
            client.put_object(Bucket="runs", Key="ready", Body=b"x" * 4096)
            break
        except Exception as error:
            print(error)
            time.sleep(0.1)
    else:
        sys.exit(1)
"""
_MAKE_CONTAINER = """
    import base64, email.utils, hmac, sys, urllib.request
    url, account, key = sys.argv[1:]
    headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
    lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
    text = "\\n".join([*lines, f"/{account}/{account}/runs", "restype:container"])
    signature = base64.b64encode(hmac.digest(base64.b64decode(key), text.encode(), "sha256"))
    headers["Authorization"] = f"SharedKey {account}:{signature.decode()}"
    address = f"{url}/{account}/runs?restype=container"
    urllib.request.urlopen(urllib.request.Request(address, headers=headers, method="PUT"))
"""


class ObjectStore:
    """``environment`` and ``prefix`` make a launch use it, through the proxy."""

    def __init__(self, lab, scheme):
        program = _find("weed", "seaweedfs/bin") if scheme != "az" else _find(*_AZURITE)
        self._lab, self._network = lab, Loopback(lab)
        self.url, self.prefix = f"{scheme}://runs", self._network.enter
        self.environment = dict(self._network.environment)
        self._port, front = free_port(), free_port()
        self._running = []
        self._start("listening", sys.executable, proxy.__file__, front, self._port)
        start = self._start_seaweedfs if scheme != "az" else self._start_azurite
        self.environment |= start(program, f"http://127.0.0.1:{front}")

    def check(self, file, *arguments):
        """Runs the tests in that file inside the network. They start proxies of their own."""
        variables = {"STORE_URL": self.url, "STORE_PORT": str(self._port)}
        self._network.check(file, *arguments, env=self.environment | variables)

    def outage(self, begins):
        flag = self._lab.folder / "outage.flag"
        flag.touch() if begins else flag.unlink()

    def requests(self):
        return read_lines(self._lab.folder / "requests.jsonl")

    def python(self, code, *arguments):
        script = self._lab.script(code, "inside.py")
        command = *self.prefix, sys.executable, script, *arguments
        return self._lab.spawn(*command, env=self.environment).exits().output

    def close(self):
        for run in self._running:
            run.process.kill()
            run.exits(-9)
        self._network.close()

    def _start(self, ready, *command, env=None):
        run = self._lab.spawn(*self.prefix, *command, env=self.environment | (env or {}))
        self._running.append(run)
        run.wait_for(ready)

    def _start_seaweedfs(self, program, front):
        folder = self._lab.folder / "seaweedfs"
        folder.mkdir()
        keys = [{"accessKey": "dummy", "secretKey": "dummy"}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        anyone = [{"name": "anonymous", "actions": user["actions"]}] * self.url.startswith("gs")
        (folder / "s3.json").write_text(json.dumps({"identities": [user, *anyone]}))
        flags = {
            "dir": "/tmp",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "admin.ui": "false",
            "webdav": "false",
            "s3.port": self._port,
            "s3.config": "/tmp/s3.json",
        }
        # It has sockets in /tmp, under names that another test's server would have too.
        # So it gets a /tmp of its own, which may hide the program: that is opened first.
        line = f'exec 3<"$0" && mount --bind {folder} /tmp && exec /dev/fd/3 "$@"'
        command = "unshare", "--mount", "sh", "-c", line, program, "mini"
        self._start("S3 API", *command, *(f"-{name}={value}" for name, value in flags.items()))
        self.python(_MAKE_BUCKET, f"http://127.0.0.1:{self._port}")
        for_gcs = {"BASE_URL": front, "ALLOW_HTTP": "true", "BEARER_TOKEN": "dummy"}
        return {"AWS_ENDPOINT_URL": front} | {f"GOOGLE_{n}": value for n, value in for_gcs.items()}

    def _start_azurite(self, program, front):
        flags = "--disableTelemetry", "--silent", "--skipApiVersionCheck", "--blobHost=127.0.0.1"
        place = "--location", self._lab.folder / "azurite", "--blobPort", self._port
        accounts = {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}
        self._start("successfully listens", program, *flags, *place, env=accounts)
        self.python(_MAKE_CONTAINER, f"http://127.0.0.1:{self._port}", AZURE_ACCOUNT, AZURE_KEY)
        return {"AZURE_STORAGE_CONNECTION_STRING": connection_string(front)}


_AZURITE = "azurite-blob", "azurite/node_modules/.bin"


def connection_string(url):
    return f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};BlobEndpoint={url}/{AZURE_ACCOUNT}"


def _find(name, folder):
    found = shutil.which(name, path=f"{SERVERS / folder}:{os.environ['PATH']}")
    return need(found, f"{name}, which .ci/install-servers installs")
