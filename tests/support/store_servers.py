"""Object stores on loopback that are programs of their own. Each yields the URL of an empty bucket."""

import base64
import contextlib
import email.utils
import hashlib
import hmac
import json
import os
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from unittest import mock

import boto3
import s3_server
from botocore.exceptions import BotoCoreError, ClientError
from s3_server import BUCKET

from distcore.cluster import Address


@contextlib.contextmanager
def seaweedfs(program):
    ports = ["master.port", "volume.port", "filer.port", "s3.port"]
    ports = {name: Address.free().port for port in ports for name in (port, f"{port}.grpc")}
    command = [program, "server", "-s3", "-s3.config=s3.json", "-dir=.", "-volume.max=100"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    credentials = [{"accessKey": "dummy", "secretKey": "dummy"}]
    identity = {"name": "dummy", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"

    def create():
        boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket=BUCKET)

    with _running(command, s3_server.settings(endpoint), create, {"s3.json": {"identities": [identity]}}):
        yield f"s3://{BUCKET}"


@contextlib.contextmanager
def azurite(program):
    port, key = Address.free().port, b"dummy"
    endpoint, encoded = f"http://127.0.0.1:{port}/dummy", base64.b64encode(key).decode()
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence"]
    settings = {k: v for k, v in s3_server.settings(endpoint).items() if not k.startswith("AZURE_")} | {
        "AZURITE_ACCOUNTS": f"dummy:{encoded}",
        "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
        "AZURE_STORAGE_ACCOUNT_KEY": encoded,
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_ALLOW_HTTP": "true",
    }

    def create():
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2021-08-06"}
        lines = [
            "PUT",
            *[""] * 11,
            *map(":".join, headers.items()),
            f"/dummy/dummy/{BUCKET}",
            "restype:container",
        ]
        signature = base64.b64encode(hmac.digest(key, "\n".join(lines).encode(), hashlib.sha256)).decode()
        headers["Authorization"] = f"SharedKey dummy:{signature}"
        request = urllib.request.Request(
            f"{endpoint}/{BUCKET}?restype=container", None, headers, method="PUT"
        )
        urllib.request.build_opener().open(request, timeout=30).close()

    with _running(command, settings, create, {}):
        yield f"az://{BUCKET}"


@contextlib.contextmanager
def _running(command, settings, create_bucket, files):
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, settings, clear=True):
        for name, document in files.items():
            Path(directory, name).write_text(json.dumps(document))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=directory, **quiet) as server:
            try:
                deadline = time.monotonic() + 90
                while True:
                    try:
                        create_bucket()
                        break
                    except (BotoCoreError, ClientError, OSError):
                        if time.monotonic() > deadline or server.poll() is not None:
                            raise
                        time.sleep(0.2)
                yield
            finally:
                server.kill()
