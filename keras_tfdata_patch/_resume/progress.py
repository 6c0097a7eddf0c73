"""Shows how far a skip has come, and gives up one that would take too long."""

import time
from collections.abc import Iterator

import keras

_QUIET_SECONDS = 3
_MOST_SECONDS = 300


class Progress:
    """Times the reading that one resume does to reach its position."""

    def __init__(self, may_give_up: bool) -> None:
        self._may_give_up, self.has_given_up = may_give_up, False

    def chunks(self, total: int, may_end_sooner: bool = False) -> Iterator[int]:
        """Yields numbers that add up to `total`. Read that many elements after each."""
        done, size, bar = 0, 1, None
        while done < total and not self.has_given_up:
            size, before = min(size, total - done), time.monotonic()
            yield size
            done, now = done + size, time.monotonic()
            if done == 1:  # Its time includes the filling of buffers.
                start = now
            if now - before < 0.1:
                size *= 2
            if (elapsed := now - start) < _QUIET_SECONDS:
                continue
            rest = elapsed / done * (total - done)
            if may_end_sooner:  # The pass that is being counted is then read once more.
                rest = min(rest, 2 * elapsed)
            self.has_given_up = self._may_give_up and rest > _MOST_SECONDS
            if bar is None and not self.has_given_up:
                print("Skipping to the position of the backup:")
                bar = keras.utils.Progbar(total, interval=1, unit_name="element")
            if bar is not None:
                bar.update(done)
