"""File descriptors that the program may close behind the client's back, and then reuse."""

import contextlib
import os


class Descriptor:
    def __init__(self, number: int) -> None:
        self.number = number
        self._identity = os.fstat(number)

    @property
    def is_ours(self) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(self.number), self._identity)
        return False

    def close(self) -> None:
        if self.is_ours:
            os.close(self.number)
