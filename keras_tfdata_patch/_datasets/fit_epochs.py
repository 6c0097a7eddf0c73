"""Turns the epochs that one `fit` counts into those of its datasets."""

from typing import Any

from keras_tfdata_patch._datasets import epochs
from keras_tfdata_patch._datasets.epochs import Epoch, Order, Schedule
from keras_tfdata_patch._datasets.stages import Stage
from keras_tfdata_patch._datasets.streams import EpochCount
from keras_tfdata_patch._native import native


def _offset(counts: list[EpochCount], first: int) -> int:
    """Returns what `fit` adds to its epochs, so that it repeats no earlier `fit`."""
    offset = max((count.fit_offset for count in counts), default=0)
    fitted = max((count.fitted for count in counts), default=0)
    has_ended = any(count.fit_ended for count in counts)
    was_set = any(count.starts_fit for count in counts)
    if first == 0 or was_set or (has_ended and offset + first < fitted):
        return fitted - first
    return offset


class FitEpochs:
    def __init__(self, training: list[Stage], validation: list[Stage]) -> None:
        self._streams = epochs.streams_in(training)
        self._shuffles = epochs.shuffles_in(training)
        self._numbering = epochs.numbering_of(training)
        self._validation_numbering = epochs.numbering_of(validation)
        # Until the first epoch, for the batch that Keras builds the model with.
        self.training = Schedule(Epoch(0, order=Order(0)))
        self.validation = Schedule(self.training.epoch)
        #: Keras makes an iterator after each epoch, and another before the next.
        self.drops_iterators = False
        #: The epoch of `fit`, and the one in which its iterator was made.
        self.epoch = self.iterator_made_in = 0
        #: It was restored, and its first iterator is the one that was broken off.
        self.goes_on = False
        #: What it adds to its epochs for the draws and for the shuffles. A dataset
        #: that is made anew over an old shuffle has counted them differently.
        self._offsets: list[int] = []
        #: The order of the next iterator. One iterator may serve many epochs.
        self._next_order = 0
        self._dataset_numbers: dict[int, int] = {}

    def _start(self, first: int) -> None:
        self._offsets = [_offset(x, first) for x in (self._streams, self._shuffles)]
        self._next_order = first + self._offsets[1]
        # Settled now, so that a backup can hold them.
        taken: set[Any] = self._numbering.epochs_read()
        self._dataset_numbers = {
            x[1]: self._numbering.dataset_number_in(x)
            for x in taken
            if x[0] == "chosen"
        }

    def _order(self, read: int, peeked: int) -> Order:
        # The other backends make an iterator only when they read from it.
        drops = self.drops_iterators and not native.is_foreign
        return Order(read, peeked * native.is_foreign, read * drops)

    def _training_epoch(self, epoch: int, order: int) -> Epoch:
        number = epoch + self._offsets[0]
        return Epoch(
            number, self._dataset_numbers.get(number, 0), self._order(order, peeked=1)
        )

    def begin(self, epoch: int) -> None:
        if not self._offsets:
            self._start(epoch)
        self.epoch = epoch
        number, read = (epoch + offset for offset in self._offsets)
        self.training.epoch = now = self._training_epoch(epoch, self._next_order)
        self._numbering.set_dataset_number(("chosen", number), now.dataset_number)
        # Negative, in case both datasets are made from one that draws.
        dataset_number = self._validation_numbering.claim_dataset_number(
            ("chosen", -1 - number)
        )
        self.validation.epoch = Epoch(
            -1 - number, dataset_number, self._order(read, peeked=0)
        )
        epochs.move_to(self._streams, number + 1)
        epochs.move_to(self._shuffles, sum(self._order(read + 1, 1)), chosen=True)
        both = zip((self._streams, self._shuffles), self._offsets, strict=True)
        for counts, offset in both:
            for count in counts:
                count.fit_offset, count.fitted = offset, epoch + offset + 1
                count.fit_ended = count.starts_fit = False
        if self.goes_on:
            made_in, self.goes_on = self.iterator_made_in, False
            self.training.epoch = self._training_epoch(made_in, self._next_order - 1)

    def note_new_iterator(self) -> None:
        self.iterator_made_in = self.epoch
        self._next_order += 1

    def start_anew(self) -> None:
        """Gives a resumed run an iterator whose draws and order it has not had."""
        self._offsets = [offset + 1 for offset in self._offsets]
        self.training.epoch = self._training_epoch(
            self.iterator_made_in, self._next_order
        )
        self._next_order += 1

    def look_ahead(self) -> None:
        """Gives the next epoch to any iterator that is made from now on."""
        self.training.epoch = self._training_epoch(self.epoch + 1, self._next_order)

    def end(self) -> None:
        if self._offsets:
            for count in self._streams + self._shuffles:
                count.fit_ended = True

    def get_state(self) -> dict[str, Any]:
        return {
            "offsets": self._offsets,
            "next_order": self._next_order,
            "iterator_made_in": self.iterator_made_in,
            "views": [item for item in self._dataset_numbers.items() if item[1]],
        }

    def set_state(self, state: dict[str, Any], goes_on: bool) -> None:
        self._offsets, self._next_order = state["offsets"], state["next_order"]
        self.iterator_made_in, self.goes_on = state["iterator_made_in"], goes_on
        self._dataset_numbers = dict(state["views"])
