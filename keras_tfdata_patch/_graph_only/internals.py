"""The private parts of Keras that graph-only layers, and splitting a model, need."""

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._patching import resolve

HAS_SPARSE_TENSORS: bool = resolve("keras.src.backend:SUPPORTS_SPARSE_TENSORS")
DatasetAdapter = resolve("keras.src.trainers.data_adapters:TFDatasetAdapter")

require_attributes(
    {
        "keras:Function": "_inputs_struct _nodes_by_depth _run_through_graph",
        "keras.src.models.functional:Functional": "_adjust_input_rank",
        "keras:Sequential": "_layers",
        "keras.layers:TextVectorization": "_lookup_layer _ragged",
    }
)
