"""moto's S3 server, with dummy credentials, in a namespace that has only loopback."""

import sys

from support.environments.loopback import Loopback

_SERVER = """
    import werkzeug.serving
    from moto.server import DomainDispatcherApplication, create_backend_app
    moto = DomainDispatcherApplication(create_backend_app)

    def serve(request, respond):
        if "step-00000004/" in request["PATH_INFO"] and request["REQUEST_METHOD"] != "DELETE":
            respond("403 Forbidden", [])
            return []
        return moto(request, respond)

    werkzeug.serving.run_simple("127.0.0.1", 9000, serve, threaded=True)
"""


class Bucket:
    """The bucket ``runs``, which refuses every upload of step 4."""

    def __init__(self, lab):
        self._lab, self._network = lab, Loopback(lab)
        self.prefix = self._network.enter
        self.environment = self._network.environment | {
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9000",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
        }
        script = lab.script(_SERVER, "s3_server.py")
        self._server = lab.spawn(*self.prefix, sys.executable, script, env=self.environment)
        self._server.wait_for("Running on")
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
        self._network.close()
