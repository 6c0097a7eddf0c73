"""Settings that hold for one thread, for the length of a block."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class ThreadValue(threading.local, Generic[T]):
    """Has a `value` for each thread, which starts as `default`."""

    def __init__(self, default: T) -> None:
        self.value = default

    @contextlib.contextmanager
    def set_to(self, value: T) -> Iterator[None]:
        before, self.value = self.value, value
        try:
            yield
        finally:
            self.value = before
