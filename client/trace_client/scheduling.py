"""How long a thread was ready to run and had no processor, which only Linux tells.

That is what sets a busy machine apart from a slow rank.
"""

import contextlib
import os
import threading

from trace_client.descriptors import Descriptor


class Starvation:
    """Counts for the thread that creates it."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._file: Descriptor | None = None
        with contextlib.suppress(OSError):
            self._file = Descriptor(os.open("/proc/thread-self/schedstat", os.O_RDONLY))
        self._counted = self._read()
        self._total = 0

    def pause(self) -> None:
        """Stop counting while the thread waits for other ranks: it has nothing to do then."""
        now = self._read()
        self._total += max(now - self._counted, 0)
        self._counted = now

    def resume(self) -> None:
        self._counted = self._read()

    def take(self) -> int:
        self.pause()
        total, self._total = self._total, 0
        return total

    def _read(self) -> int:
        if self._file is None:
            return 0
        try:
            return int(os.pread(self._file.number, 64, 0).split()[1])
        except (OSError, ValueError, IndexError):  # The program may have closed all descriptors.
            self._file = None
            return 0

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # The interpreter may be half gone.
            if self._file is not None:
                self._file.close()
