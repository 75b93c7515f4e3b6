import uuid

import pytest
import s3_server


@pytest.fixture(scope="module")
def running():
    with s3_server.serving() as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    running.intercept = None
    running.requests.clear()


@pytest.fixture
def url(server):
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}"
