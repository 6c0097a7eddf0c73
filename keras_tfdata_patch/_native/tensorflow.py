"""TensorFlow as the native backend."""

from typing import Any

import tensorflow as tf

from keras_tfdata_patch._native.base import Adapter, NativeTensor


class _TensorFlow(Adapter):
    is_foreign = False
    steps_read_cpu_state = False

    def to_numpy(self, value: NativeTensor) -> Any:
        # NumPy cannot read a metric that a strategy adds up over its replicas.
        return super().to_numpy(
            value.read_value() if isinstance(value, tf.Variable) else value
        )

    def rank(self) -> int:
        task = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        after_chief = task.task_type == "worker" and "chief" in task.cluster_spec().jobs
        return int(task.task_id or 0) + after_chief

    def process_count(self) -> int:
        cluster = (
            tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
        )
        return sum(map(cluster.num_tasks, {"chief", "worker"} & set(cluster.jobs))) or 1


ADAPTER = _TensorFlow()
