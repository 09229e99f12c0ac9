import hashlib
import os
import signal
import sys
import time

import numpy as np
import pytest

from gpuclassify.images.base import sandbox
from gpuclassify.images.base.stored import Unreadable

posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no such limits")


def test_a_process_serves_one_borrower_at_a_time_and_then_the_next():
    with sandbox.borrow() as one, sandbox.borrow() as other:
        ids = one.call(os.getpid), other.call(os.getpid)
        assert len({os.getpid(), *ids}) == 3
        assert one.call(os.write, 1, b"noise") == 5
        assert one.call(np.arange, 10**6).flags.writeable
        with pytest.raises(Unreadable, match="No such file"):
            one.call(os.stat, "nothing here")
    with sandbox.borrow() as again:
        assert again.call(os.getpid) == ids[0]


def test_a_crash_fails_one_call():
    with sandbox.borrow() as process:
        with pytest.raises(Unreadable, match="crashed"):
            process.call(os._exit, 3)
        own = process.call(os.getpid)
    os.kill(own, getattr(signal, "SIGKILL", signal.SIGTERM))
    with sandbox.borrow() as process:
        assert process.call(abs, -1) == 1


def busy_in_python(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(1000))
    return "done"


@posix
def test_only_a_call_that_never_returns_to_python_is_stopped(monkeypatch):
    monkeypatch.setattr(sandbox, "STUCK_SECONDS", 0.4)
    with sandbox.borrow() as process:
        assert process.call(busy_in_python, 0.7) == "done"
        with pytest.raises(Unreadable, match="never finishes"):
            process.call(hashlib.pbkdf2_hmac, "sha256", b"", b"", 2**31 - 1)


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's limit")
def test_memory_is_limited():
    with sandbox.borrow() as process, pytest.raises(Unreadable, match="not enough memory"):
        process.call(bytearray, 2**31)
