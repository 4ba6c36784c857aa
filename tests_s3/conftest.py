"""Buckets, on a real S3 server. `make test-s3` runs these."""

import os
import secrets

import pytest

from tests.conftest import *  # noqa: F403
from tests_s3 import server


@pytest.fixture(scope="session", autouse=True)
def _proxy(tmp_path_factory):
    """The clients get this endpoint and made-up keys, and look for no others."""
    with server.minio(tmp_path_factory.mktemp("minio")) as port, server.Proxy(port) as proxy:
        for name in list(os.environ):
            if name.startswith("AWS_") or name.lower().endswith("_proxy"):
                del os.environ[name]
        os.environ |= {
            "AWS_ENDPOINT_URL": f"http://{server.LOOPBACK}:{proxy.server_port}",
            "AWS_ACCESS_KEY_ID": server.KEY,
            "AWS_SECRET_ACCESS_KEY": server.SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        yield proxy
        proxy.shutdown()


@pytest.fixture
def proxy(_proxy):
    _proxy.faults = 0
    yield _proxy
    _proxy.heal()


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """An empty folder, with a name that needs quoting. Nothing may land in the current one."""
    from meshwright.storage.places import locate

    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield locate(f"s3://{server.BUCKET}/{secrets.token_hex(4)} é+%20")
    assert not (tmp_path / "s3:").exists()
