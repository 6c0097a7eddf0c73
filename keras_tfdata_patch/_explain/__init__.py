"""Says what a pipeline will do, from the record of its stages. It needs no patch."""

import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset
from keras_tfdata_patch._datasets.stages import stage_of
from keras_tfdata_patch._explain import findings, profiling, steps
from keras_tfdata_patch._explain.report import Report, Row


def explain(dataset: Dataset, profile: int | None = None) -> Report:
    """Says what can hurt in a pipeline, and what each of its steps draws and reads.

    It does not consume the dataset, nor move its epoch or the order of a shuffle.
    The report is for people to read, so its wording may change.

    Args:
        dataset: A `tf.data.Dataset`.
        profile: A number of elements. A copy of the pipeline then makes that many,
            once for each step, and the report has the time that each step
            takes. The copy runs one step at a time, and without caches. Python
            code in it, as of `from_generator`, really runs.

    Returns:
        A report that prints as text, and shows as a table in a notebook.

    Example:

    >>> flip = keras.layers.RandomFlip(seed=1, name="flip")
    >>> images = tf.data.Dataset.from_tensors(np.zeros((2, 2, 3), "float32"))
    >>> explain(images.map(flip).cache())
    What can hurt:
    - step 3, cache
       frozen: the draws of step 2: every epoch gets those of the first
    <BLANKLINE>
    1. from_tensors
    2. map(flip)
       draws: flip; repeatably, from seed 1
    3. cache
    """
    if not isinstance(dataset, tf.data.Dataset):
        raise TypeError(
            "`dataset` must be a `tf.data.Dataset`, not an iterator or a distributed "
            f"dataset. Pass the dataset that it was made from. Received: {dataset!r}"
        )
    if profile is not None and (isinstance(profile, bool) or not _is_count(profile)):
        raise ValueError(
            "`profile` must be the number of elements to time, such as 20. "
            f"Received: profile={profile!r}"
        )
    stage = stage_of(dataset._variant_tensor)
    if stage is None or not tf.executing_eagerly():
        raise ValueError(
            "Cannot explain a dataset that was made inside a graph, or before "
            "`import keras_tfdata_patch`. Make it after the import, and call "
            "`explain` outside `tf.function`."
        )
    order = steps.in_order(stage)
    shown = steps.steps_of(order)
    elements, seconds = 0, dict[steps.Step, float]()
    if profile:
        elements, seconds = profiling.measure(order, shown, int(profile))
    rows = (
        Row(step.number, step.title, findings.of(step, shown), seconds.get(step))
        for step in shown
    )
    return Report(tuple(rows), elements)


def _is_count(value: object) -> bool:
    return hasattr(value, "__index__") and value.__index__() > 0
