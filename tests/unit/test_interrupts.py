"""Ctrl-C and SIGTERM end the program at once, even while a job is stuck in a socket."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest
from test_downloads import fake_folder

import kubexm
from support.planning import write_cluster

# A shell starts a background job with SIGINT ignored, and the tests may be one.
PROGRAM = """\
import signal, sys
sys.path.insert(0, sys.argv.pop(1))
import kubexm
signal.signal(signal.SIGINT, signal.default_int_handler)
kubexm.run()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_stalled_push_ends_within_two_seconds(tmp_path, number):
    bundle = fake_folder(tmp_path / "bundle", ["amd64"])
    with socket.create_server(("127.0.0.1", 0)) as registry:  # it never answers
        registry.settimeout(60)
        address = f"127.0.0.1:{registry.getsockname()[1]}"
        settings = {"privateRegistry": address, "auths": {address: {"plainHTTP": True}}}
        write_cluster(tmp_path, registry=settings)
        words = ["bundle", "push", "-f", "c.json", "--bundle", bundle]
        argv = [sys.executable, "-c", PROGRAM, Path(kubexm.__file__).parent, *words]
        environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}  # and so no proxy
        with subprocess.Popen(
            argv, cwd=tmp_path, env=environment, stdout=PIPE, stderr=STDOUT, text=True
        ) as run:
            try:
                with registry.accept()[0] as request:
                    assert b" /v2/" in request.recv(4096)
                    run.send_signal(number)
                    began = time.monotonic()
                    said = run.communicate(timeout=30)[0]
                    took = time.monotonic() - began
            finally:
                run.kill()
    assert run.returncode == 130 and "interrupted" in said and "Traceback" not in said, said
    assert took < 2
