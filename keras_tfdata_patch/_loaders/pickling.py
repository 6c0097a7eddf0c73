"""Tells the copy of a `DataLayer` which process it has come from."""

from typing import Any

from keras_tfdata_patch._loaders import workers
from keras_tfdata_patch._loaders.data_layer import DataLayer
from keras_tfdata_patch._patching import Function, around


def _generators_in(saveable: Any) -> list[workers.WorkerSeedGenerator]:
    layers = saveable._flatten_layers() if hasattr(saveable, "_flatten_layers") else ()
    return [x.seed_generator for x in layers if isinstance(x, DataLayer)]


def unpickle(load: Function, arguments: tuple[Any, ...], origin: int) -> Any:
    """Pickles hold the name of this function."""
    saveable = load(*arguments)
    for generator in _generators_in(saveable):
        generator.home = workers.Home.of_copy(origin)
    return saveable


@around("keras.src.saving.keras_saveable:KerasSaveable", "__reduce__")
def remember_origin(original: Function, saveable: Any) -> Any:
    """A `DataLayer` that is pickled for each task would repeat its draws.

    Keras pickles by way of the config, which has no place for the process.
    """
    reduced = original(saveable)
    if not _generators_in(saveable):
        return reduced  # It must open without this package.
    return unpickle, (*reduced, workers.process_id())
