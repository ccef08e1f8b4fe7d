"""A real server on loopback, for tests."""

import os
import socket
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from decoding_lab import Lab
from decoding_lab.server.access import Access
from decoding_lab.server.host import Host
from decoding_lab.server.launch import Address, launch

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
PRIVATE = Access(is_public=False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def require(found, what):
    """Outside CI, a test whose program is missing skips."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
    return found


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


@contextmanager
def serve(flags, access=PRIVATE):
    exact = {} if "vllm_url" in flags else {"dtype": "float32", "only_cpu": True}
    host = Host(Lab(**exact, **flags), {})
    page = launch(host, Address("127.0.0.1", free_port(), share=False), access)
    try:
        yield SimpleNamespace(host=host, url=page.local_url)
    finally:
        host.close()
        page.close(verbose=False)


def lab_of(server):
    with server.host.borrow() as lab:
        return lab
