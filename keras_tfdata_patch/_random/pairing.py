"""Warns when layers with one seed, as for images and masks, do not draw alike."""

import warnings
from collections.abc import Hashable, Iterable

from keras_tfdata_patch._random.seeds import Draws

_CAUSES = (
    "one has been traced more often than the other, as by a `map` for a preview. "
    "Make new layers for the preview, or map both each time",
    "they come after different `shard` calls. Shard both datasets alike",
    "only one of them is followed by a `cache` or a `snapshot`. Store both, or neither",
)


def warn_if_unpaired(stages: Iterable[tuple[Draws, Hashable, bool]]) -> None:
    """Takes the draws of each stage, its shards, and whether it is stored."""
    uses: dict[int, dict[int, set[tuple[Hashable, ...]]]] = {}
    for draws, shards, is_stored in stages:
        for use in draws:
            ways = uses.setdefault(use.seed, {}).setdefault(id(use.generator), set())
            ways.add((use.earlier_traces, shards, is_stored))
    for seed, by_generator in uses.items():
        first, *others = by_generator.values()
        for other in (other for other in others if not first & other):
            pairs = zip(_CAUSES, next(iter(first)), next(iter(other)), strict=True)
            cause = next(cause for cause, one, two in pairs if one != two)
            warnings.warn(
                f"Two layers or generators in this pipeline have the seed {seed}, but "
                f"will not draw alike: {cause}. If they need not be paired, give them "
                "different seeds.",
                stacklevel=2,
            )
            break
