"""A folder that is written in over a long time, while anything may happen to its name."""

import os
import sys
import weakref
from pathlib import Path

from gpuclassify.storage.atomic import sync


class HeldFolder:
    """An open folder. On Linux `path` leads to this very one, even after another has taken its name."""

    def __init__(self, name: Path) -> None:
        self.path, self.syncs = name.resolve(), True
        """`syncs` is false on file systems that refuse to sync a folder."""
        if sys.platform != "win32":
            descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY)
            # Not closed while anyone can use `path`, which would then lead to whatever got the number next.
            weakref.finalize(self, os.close, descriptor).atexit = False
            self.syncs = sync(descriptor)
            if (held := Path(f"/proc/self/fd/{descriptor}")).is_dir():
                self.path = held
