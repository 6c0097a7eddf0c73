"""The private parts of AutoGraph."""

from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status
from tensorflow.python.autograph.impl.api import tf_convert

AUTOGRAPH = "tensorflow.python.autograph"
