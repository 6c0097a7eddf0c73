"""Gives a generator a stream of its own in each thread and process of a loader.

Threads would race for its one counter, and processes would each advance a copy
of it. Equal generators still draw alike within a worker.
"""

import dataclasses
import multiprocessing
import os
import secrets
import sys
import threading
import weakref
from itertools import count
from typing import Any, Self

import keras
import tensorflow as tf

from keras_tfdata_patch._aliases import Generator
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._loaders import internals
from keras_tfdata_patch._native import native
from keras_tfdata_patch._random import generators

_thread_numbers = count()
_process_ids: dict[int, int] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.number = next(_thread_numbers)
        #: Moves on with each draw from a copy that was sent to this thread.
        self.draws_by_copies = 0


_thread = _Thread()


def process_id() -> int:
    """A number that no other process has, on any host."""
    return _process_ids.setdefault(os.getpid(), secrets.randbits(63))


@dataclasses.dataclass(frozen=True)
class Home:
    """Where a generator draws as Keras's own does. Anywhere else is a worker."""

    process: int
    thread: weakref.ref[threading.Thread]
    #: Sets a copy apart from those that were sent with earlier tasks.
    task: tuple[int, ...] = ()

    @classmethod
    def here(cls) -> Self:
        return cls(process_id(), weakref.ref(threading.current_thread()))

    @classmethod
    def of_copy(cls, origin: int) -> Self:
        """Copies that arrive together, as for images and masks, get the same task."""
        home = cls(origin, weakref.ref(threading.main_thread()))
        if home.worker() is None:
            return home
        return cls(origin, home.thread, (_thread.number, _thread.draws_by_copies))

    def other_process(self) -> int | None:
        """A number for this loader process and epoch, or `None` if it is not one."""
        torch_data = sys.modules.get("torch.utils.data")
        if torch_data and (worker := torch_data.get_worker_info()):
            return worker.seed  # New each epoch, and set by `torch.manual_seed`.
        if multiprocessing.current_process().daemon or process_id() != self.process:
            return process_id()
        return None

    def worker(self) -> tuple[int | None, ...] | None:
        """What tells the calling worker from all others, or `None` at home."""
        is_home = threading.current_thread() in (threading.main_thread(), self.thread())
        worker = self.other_process(), None if is_home else _thread.number, *self.task
        return None if worker == (None, None) else worker


def is_being_traced() -> bool:
    return bool(
        native.is_compiling()
        or not tf.executing_eagerly()
        or internals.in_symbolic_scope()
    )


class WorkerSeedGenerator(keras.random.SeedGenerator):
    home: Home

    @classmethod
    def adopt(cls, generator: Generator, home: Home) -> Self:
        """Makes `generator` one of these, for whoever holds it."""
        if type(generator) is keras.random.SeedGenerator:
            vars(generator).setdefault("_draws", {})
            generator.home, generator.__class__ = home, cls
        return generator

    def next(self, ordered: bool = True) -> Any:
        if is_being_traced() or keras_internals.get_stateless_scope() is not None:
            return super().next(ordered)
        if (worker := self.home.worker()) is None or context.routing():
            return super().next(ordered)
        _thread.draws_by_copies += bool(self.home.task)
        draws = self._draws[worker] = self._draws.get(worker, 0) + 1
        if "_base_seed" not in vars(self):  # Once: JAX's `fit` may hold the state.
            self._base_seed = generators.base_seed(self)
        stream = generators.mix(self._base_seed, *worker) % (2**31 - 2)
        return keras.ops.convert_to_tensor([stream, draws], dtype=self.state.dtype)
