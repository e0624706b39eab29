"""Finding, starting and stopping the servers that tests run."""

import os
import shutil
import socket
import time
from pathlib import Path

from tests.support import need

ROOT = Path(__file__).parents[2]


def program(name):
    found = shutil.which(name, path=os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]]))
    need(found, f"{name} is not installed: run .ci/install-tools")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, what, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} seconds for {what}"
        time.sleep(pause)
    return result
