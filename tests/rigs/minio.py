"""A real MinIO on loopback. Use its fixtures by importing `minio`, `bucket` and `place`."""

import os
import select
import socket
import socketserver
import struct
import subprocess
import threading
import urllib.request
import uuid
from contextlib import contextmanager

import pytest

from pvdask.io.location import Location
from tests.rigs.programs import free_port, program, wait_for


class Minio:
    access_key = "tester-access-key"
    secret_key = "tester-secret-key"

    def __init__(self, folder, port=None):
        self.folder = folder
        self.address = f"127.0.0.1:{port or free_port()}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            # Should a guard ever fail, the request for credentials stays on this server.
            "AWS_METADATA_ENDPOINT": f"http://{self.address}",
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        self.folder.mkdir(exist_ok=True)
        settings = {
            "HOME": str(self.folder.parent),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [program("minio"), "server", "--address", self.address, self.folder]
        self.process = subprocess.Popen(
            command, env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_for(self._is_ready, "MinIO")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def new_bucket(self, name=None):
        name = name or f"test-{uuid.uuid4().hex[:12]}"
        (self.folder / name).mkdir()
        return Location(f"s3://{name}")

    def _is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://{self.address}/minio/health/cluster", timeout=5):
                return True
        except OSError:
            return False


@contextmanager
def dropping_first_put(server):
    """A relay to the server that resets the connection of one PUT. Yields its URL, and the event of that."""
    dropped = threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with self.request as near, socket.create_connection(server.address.split(":")) as far:
                while data := (source := select.select([near, far], [], [])[0][0]).recv(2**16):
                    if data.startswith(b"PUT") and not dropped.is_set():
                        near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                        dropped.set()
                        return
                    (far if source is near else near).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_address[1]}", dropped
        finally:
            relay.shutdown()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio") / "data") as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """An empty bucket's Location. This process, and those that it starts from now on, can reach it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in minio.environment.items():
        monkeypatch.setenv(name, value)
    return minio.new_bucket()


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """An empty folder, once on a disk and once in MinIO."""
    root = Location.of(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")
    return root / "place"
