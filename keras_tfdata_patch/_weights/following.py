"""Lets one long iterator follow weights that are written in place."""

import time
import warnings

from keras_tfdata_patch._native import native
from keras_tfdata_patch._weights.mirrors import Mirror, VariableMirror

#: The share of the loop's time that copying may take.
_SHARE = 0.02
#: The seconds of copying that may be saved up, and spent at once.
_MOST_CREDIT = 0.1


class Follower:
    """Refreshes an iterator's weights between its elements, within a budget."""

    def __init__(self, mirrors: list[Mirror]) -> None:
        self._mirrors = mirrors
        self._credit, self._last = _MOST_CREDIT, time.perf_counter()
        self._has_warned = False

    @classmethod
    def of(cls, mirrors: list[Mirror]) -> "Follower | None":
        mirrors = [mirror for mirror in mirrors if isinstance(mirror, VariableMirror)]
        return cls(mirrors) if mirrors and native.hides_writes else None

    def step(self) -> None:
        start = time.perf_counter()
        self._credit = min(_MOST_CREDIT, self._credit + (start - self._last) * _SHARE)
        # Writes that leave no trace get the upper half of the credit only.
        thoroughly = self._credit > _MOST_CREDIT / 2
        for mirror in self._mirrors:
            if not (thoroughly or mirror.is_stale):
                continue
            if self._credit > 0 and not native.needs_all_ranks(mirror.value):
                mirror.refresh(thoroughly)
            elif mirror.is_stale:
                self._warn(mirror)
        self._last = time.perf_counter()
        self._credit -= self._last - start

    def _warn(self, mirror: Mirror) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"A `tf.data` iterator lags behind '{mirror.name}', which is being "
                "trained: copying its weights at every step would slow training down, "
                "or would need all processes. Call "
                "`keras_tfdata_patch.refresh_weights()` whenever it must catch up.",
                stacklevel=2,
            )
