"""The parts of the package, in the order in which they are installed."""

import dataclasses

#: Without any of these, the import raises. `_datasets` must see only the last of
#: the traces that `_random` makes, and so comes after it.
CORE = ("_dispatch", "_operators", "_random", "_datasets", "_weights")


@dataclasses.dataclass(frozen=True)
class Part:
    """A folder that steps aside if a name which it needs has moved.

    Attributes:
        module: It has the `names`. If its patches fail one by one, it also has
            `NEEDS` and `LEFT_OUT`.
        loss: What users get without it.
        names: The public names that it gives the package.
    """

    module: str
    loss: str
    names: tuple[str, ...] = ()


OPTIONAL = (
    Part("_reinstall", "After `set_backend`, this package must be imported again"),
    Part("_ragged", "Ops refuse ragged batches"),
    Part("_autograph", "A layer cannot test a graph tensor with Python's `if`"),
    Part("_fixes", "Ops and layers keep Keras's faults, and refuse boxes and masks"),
    Part("_outputs", "Layers cannot return Python values", ("compute_output_spec",)),
    Part("_optimizer", "Functions run as they were written", ("jit_compile",)),
    Part("_resume", "Backups are Keras's own, and resume at the start of an epoch"),
    Part("_graph_only", "Models that take strings run only in a graph"),
    Part("_export", "Models with preprocessing or 64-bit inputs cannot be exported"),
    Part("_loaders", "There is nothing for other loaders", ("DataLayer", "Transform")),
    Part("_explain", "There is no `explain`", ("explain",)),
    Part("_testing", "There is no `assert_matches_eager`", ("assert_matches_eager",)),
)
