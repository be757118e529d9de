"""Work that runs on a thread of its own until it is told to stop."""

import threading
from abc import ABC, abstractmethod


class Background(ABC):
    def __init__(self, name: str, close_seconds: float | None = None) -> None:
        self._close_seconds = close_seconds
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(self._close_seconds)

    @abstractmethod
    def _run(self) -> None:
        """Return soon after `_stopping` is set."""
