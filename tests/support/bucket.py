"""moto's S3 server, with dummy credentials, in a namespace that has only loopback."""

import sys

from support.needs import need_namespaces, need_program

_SERVER = """
    import werkzeug.serving
    from moto.server import DomainDispatcherApplication, create_backend_app
    moto = DomainDispatcherApplication(create_backend_app)

    def serve(request, respond):
        if "step-00000004/" in request["PATH_INFO"] and request["REQUEST_METHOD"] != "DELETE":
            respond("503 Slow Down", [])
            return []
        return moto(request, respond)

    werkzeug.serving.run_simple("127.0.0.1", 9000, serve, threaded=True)
"""


class Bucket:
    """The bucket ``runs``, which fails every upload of step 4."""

    def __init__(self, lab):
        need_namespaces("--net")
        self._lab = lab
        script, ip = lab.script(_SERVER, "s3_server.py"), need_program("ip", "iproute2")
        self.environment = {
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9000",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        } | {name: None for name in lab.environment if name.lower().endswith("_proxy")}
        line = f"{ip} link set lo up && exec {sys.executable} {script}"
        self._server = lab.spawn("unshare", "--net", "sh", "-c", line, env=self.environment)
        self._server.wait_for("Running on")
        self.prefix = ["nsenter", f"--net=/proc/{self._server.pid}/ns/net"]
        self.call("urlopen(Request('http://127.0.0.1:9000/runs', method='PUT'))")

    def call(self, code):
        """Runs Python inside the namespace, and returns what it prints."""
        opening = "import obstore, outlast; from urllib.request import Request, urlopen;"
        opening += "store = obstore.store.S3Store('runs');"
        command = [*self.prefix, sys.executable, "-c", opening + code]
        return self._lab.spawn(*command, env=self.environment).exits().output.strip()

    def folders(self, path):
        listed = self.call(
            f"print(*obstore.list_with_delimiter(store, {path!r})['common_prefixes'])"
        )
        return sorted(folder.rpartition("/")[2] for folder in listed.split())

    def close(self):
        self._server.process.kill()
        self._server.exits(-9)
