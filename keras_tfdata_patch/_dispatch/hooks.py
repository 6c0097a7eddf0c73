"""The functions of this folder that other parts wrap.

`_dispatch` imports no other part. A part joins in with an ordinary patch whose target
is one of these, as in `@around(*hooks.CALL_OP)`. A part that is installed later wraps
those before it.
"""

_OPS, _LAYERS = f"{__package__}.ops", f"{__package__}.layers"

#: Takes each op call in a trace, and runs it on one side or the other.
ROUTE_OP = _OPS, "route"
#: Says whether an argument sends an op to TensorFlow.
IS_BEYOND_NATIVE = _OPS, "is_beyond_native"
#: Converts the arguments of an op that runs as TensorFlow.
CONVERT_ARGUMENTS = _OPS, "convert_arguments"
#: Calls a function of Keras's TensorFlow backend.
CALL_OP = _OPS, "call"
#: Converts the inputs of one of Keras's preprocessing layers.
CONVERT_INPUTS = _LAYERS, "convert_inputs"
#: Calls a layer that runs as TensorFlow.
CALL_LAYER = _LAYERS, "call_as_tensorflow"
