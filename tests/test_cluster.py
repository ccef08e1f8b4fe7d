"""A real Ray cluster on this machine."""

import os
import signal
import subprocess
import sys

import psutil

from tests.serving import wait_until
from tests.test_bulk import ARGUMENTS, MIXED, save, tokens


def test_a_worker_is_killed_and_the_results_equal_one_process(tiny_flags, command, monkeypatch):
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or other tests would starve the workers
    save(MIXED * 8)
    command(*ARGUMENTS[:-1], "whole.jsonl")
    flags = [*tiny_flags, "--ray_address", "local", "--ray_workers", "2", "--max_batch_size", "2"]
    with subprocess.Popen([sys.executable, "-m", "decoding_lab", *ARGUMENTS, *flags]) as driver:
        try:
            wait_until(lambda: os.path.exists("out.jsonl") and os.path.getsize("out.jsonl"), 120)
            family = psutil.Process(driver.pid).children(recursive=True)
            workers = [p for p in family if "".join(p.cmdline()).startswith("ray::Worker")]
            assert len(workers) == 2 and os.path.exists("out.jsonl.resume")
            ours = [
                c.laddr.ip
                for p in family
                if p.is_running()
                for c in p.net_connections()
                if c.status == "LISTEN"
            ]
            assert {ip.removeprefix("::ffff:") for ip in ours} == {"127.0.0.1"}
            workers[0].send_signal(signal.SIGKILL)
            assert driver.wait(180) == 0
        finally:
            driver.send_signal(signal.SIGINT)
    assert tokens() == tokens("whole.jsonl")
