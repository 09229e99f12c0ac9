"""Keeps BLAS on one thread while any CPU engine works, and then gives the process its setting back."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _OneThread:
    """Holds BLAS to one thread. The first to enter lowers the count, and the last to leave restores it.

    threadpoolctl heeds only the thread that lowered it, so a thread of our own does both for them.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._limit = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._keeper = ThreadPoolExecutor(1, "gpuclassify-blas")
                self._keeper.submit(lambda: self._limit.enter_context(blas().limit(limits=1))).result()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                with self._keeper:
                    self._keeper.submit(self._limit.close).result()


one_thread = _OneThread()
