"""An S3 server on loopback, moto's, whose requests a test can watch and spoil."""

import contextlib
import io
import logging
import os
import threading
import time
import urllib.request
from typing import NamedTuple
from unittest import mock

from moto.moto_server.werkzeug_app import MotoRequestHandler, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

BUCKET = "bucket"


class Request(NamedTuple):
    method: str
    path: str
    query: str
    range: str


def error(status, code="Injected"):
    """Return a reply as S3 words its errors."""
    return Response(f"<Error><Code>{code}</Code></Error>", status, mimetype="application/xml")


def settings(endpoint):
    """Return an environment in which a client can reach nothing but the endpoint."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith("AWS_") and "proxy" not in k.lower()}
    return kept | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_REGION": "us-east-1",
    }


def create_bucket(endpoint):
    request = urllib.request.Request(f"{endpoint}/{BUCKET}", method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).close()


class Server:
    """`intercept`, if set, gets each `Request` and a function that carries it out, and returns the reply."""

    def __init__(self):
        self.requests = []
        self.intercept = None
        self._busy = []
        self._app = create_backend_app("s3")
        self._atomic = threading.Lock()  # S3 checks a condition and writes in one step, and moto in two.

    def __call__(self, environ, start_response):
        request = Request(*(environ.get(key, "") for key in _FIELDS))
        environ["wsgi.input"] = io.BytesIO(
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        )
        self.requests.append(request)

        def carry_out():
            with self._atomic:
                return Response.from_app(self._app, environ, buffered=True)

        intercept = self.intercept
        self._busy.append(request)
        try:
            return (intercept(request, carry_out) if intercept else carry_out())(environ, start_response)
        finally:
            self._busy.pop()

    def settle(self):
        """Wait for the requests of a client that was killed."""
        while self._busy:
            time.sleep(0.001)


_FIELDS = ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING", "HTTP_RANGE")


@contextlib.contextmanager
def serving():
    """Run a server with one bucket, and point this process and its children at it."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    listener = make_server("127.0.0.1", 0, server, threaded=True, request_handler=MotoRequestHandler)
    thread = threading.Thread(target=listener.serve_forever, args=(0.02,))
    thread.start()
    endpoint = f"http://127.0.0.1:{listener.server_port}"
    try:
        create_bucket(endpoint)
        with mock.patch.dict(os.environ, settings(endpoint), clear=True):
            yield server
    finally:
        listener.shutdown()
        thread.join()
        listener.server_close()
