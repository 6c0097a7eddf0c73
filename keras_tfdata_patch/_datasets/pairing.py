"""Finds layers with one seed, as for images and masks, that cannot draw alike."""

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Hashable, Iterable

from keras_tfdata_patch._datasets.stages import Stage
from keras_tfdata_patch._random.draws import Draw, DrawOwner

#: The way from the reader to a stage: which input it takes, where there are several.
Branch = tuple[tuple[Stage, int], ...]

_CAUSES = (
    "only one of them is followed by a `cache` or a `snapshot`. Store both, or neither",
    "only one of them is followed by a `shard`. Shard both datasets alike",
    "one of them was stored in another dataset before. Store both datasets in one "
    "`cache`, after the `zip`",
)


@dataclasses.dataclass(frozen=True)
class Use:
    draws: list[Draw]
    branch: Branch
    #: What paired draws must agree in, with an item for each of `_CAUSES`.
    way: tuple[Hashable, ...]


def _are_zipped(first: Branch, second: Branch) -> bool:
    fork = next(((a, b) for a, b in zip(first, second, strict=False) if a != b), None)
    return bool(fork and fork[0][0] is fork[1][0] and fork[0][0].name == "zip_dataset")


def _message(seed: int | None, cause: str) -> str:
    return (
        f"Two layers or generators in this pipeline have the seed {seed}, but cannot "
        f"draw alike: {cause}. If they need not be paired, give them different seeds."
    )


def check(uses: Iterable[Use]) -> None:
    """Raises if they are zipped. In one chain they may share a seed by habit."""
    by_seed: dict[int | None, dict[DrawOwner, dict[tuple[Hashable, ...], Branch]]]
    by_seed = collections.defaultdict(lambda: collections.defaultdict(dict))
    for use in uses:
        for draw in (draw for draw in use.draws if draw.seed is not None):
            by_seed[draw.seed][draw.owner][use.way] = use.branch
    for seed, by_owner in by_seed.items():
        for first, second in itertools.combinations(by_owner.values(), 2):
            if first.keys() & second.keys():
                continue
            pairs = zip(_CAUSES, next(iter(first)), next(iter(second)), strict=True)
            message = _message(seed, next(cause for cause, a, b in pairs if a != b))
            branches = itertools.product(first.values(), second.values())
            if any(itertools.starmap(_are_zipped, branches)):
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)


def check_in_graph(draws: list[Draw]) -> None:
    """Checks layers with one seed in a dataset that is made inside a graph."""
    firsts = {draw.owner: draw for draw in reversed(draws) if draw.seed is not None}
    for first, second in itertools.combinations(firsts.values(), 2):
        if first.seed == second.seed and first.traced != second.traced:
            cause = (
                "one has been traced more often than the other, and this dataset is "
                "made inside a `tf.function`. Make it outside, and pass it in"
            )
            raise ValueError(_message(first.seed, cause))
