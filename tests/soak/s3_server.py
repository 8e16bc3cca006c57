"""``s3_server.py ADDRESS PORT``: moto's S3, which answers 503 while the file ``outage`` exists."""

import io
import logging
import os
import sys
import threading

import werkzeug.serving
from moto.server import create_backend_app

moto = create_backend_app("s3")
one_at_a_time = threading.Lock()  # moto's conditional writes are not atomic.


@werkzeug.Request.application
def serve(request):
    body = request.get_data()  # Outside the lock, since the client may be frozen or cut off.
    if os.path.exists("outage"):
        print("refused", request.method, request.path, flush=True)
        return werkzeug.Response("<Error><Code>SlowDown</Code></Error>", 503)
    with one_at_a_time:
        environ = request.environ | {"wsgi.input": io.BytesIO(body)}
        return werkzeug.Response.from_app(moto, environ, buffered=True)


logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = werkzeug.serving.make_server(sys.argv[1], int(sys.argv[2]), serve, threaded=True)
werkzeug.Client(moto).put("/runs")
print("listening", flush=True)
server.serve_forever()
