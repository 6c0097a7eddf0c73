"""Groups the stages of a pipeline into the steps that the user wrote."""

import dataclasses

from keras_tfdata_patch._datasets.stages import Stage


@dataclasses.dataclass(eq=False)
class Step:
    """One call that gave the user a dataset."""

    number: int
    #: The last of them makes that dataset.
    stages: list[Stage]
    inputs: list["Step"]

    @property
    def last(self) -> Stage:
        return self.stages[-1]

    @property
    def title(self) -> str:
        """Such as `map(augment)`, or `zip of steps 2, 4` where it is no plain chain."""
        call = self.last.user_call
        text = (call and call.text) or self.last.kind
        inputs = [step.number for step in self.inputs]
        if inputs in ([], [self.number - 1]):
            return text
        return f"{text} of step{'s' * (len(inputs) > 1)} {', '.join(map(str, inputs))}"


def in_order(last: Stage) -> list[Stage]:
    """All stages of a pipeline, each after its inputs, and branch by branch."""
    order: dict[Stage, None] = {}
    pending = [last]
    while pending:
        missing = [x for x in pending[-1].inputs if x not in order]
        if missing:
            pending.append(missing[0])
        else:
            order[pending.pop()] = None
    return list(order)


def steps_of(order: list[Stage]) -> list[Step]:
    ends = {order[-1]} | {
        each
        for stage in order
        for each in stage.inputs
        if each.user_call is not stage.user_call
    }
    steps: dict[Stage, Step] = {}
    inside: dict[Stage, dict[Stage, None]] = {}
    for stage in order:
        own = (y for x in stage.inputs if x not in ends for y in inside[x])
        inside[stage] = dict.fromkeys([*own, stage])
        if stage in ends:
            inputs = (steps[y] for x in inside[stage] for y in x.inputs if y in ends)
            stages, unique = list(inside[stage]), list(dict.fromkeys(inputs))
            steps[stage] = Step(len(steps) + 1, stages, unique)
    return list(steps.values())
