"""The process-wide TensorFlow settings that the command makes, and the library never does."""

import importlib
import json
import os
import sys
from typing import Any, Literal

StrategyName = Literal["mirrored", "multi-worker", "parameter-server"]


def import_tensorflow() -> None:
    """Imports it without its start-up notes, some of which no log level silences."""
    if "tensorflow" in sys.modules or "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # Errors still raise.
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        importlib.import_module("tensorflow")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def start_tensorflow(device: str, *, deterministic: bool = True) -> None:
    """Chooses the device, and makes its kernels deterministic."""
    import_tensorflow()
    import tensorflow as tf

    from trainers.devices import choose_device

    choose_device(device)
    if deterministic:
        tf.config.experimental.enable_op_determinism()
    tf.get_logger().setLevel("ERROR")


def describe_device() -> str:
    """Where the work is done, such as "the CPU" or "gpu:1 (Tesla T4)"."""
    import tensorflow as tf

    if not (gpus := tf.config.get_visible_devices("GPU")):
        return "the CPU"
    name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unknown")
    return f"gpu:{gpus[0].name.rpartition(':')[2]} ({name})"


def make_strategy(name: StrategyName, peer_timeout: float = 300) -> Any:
    """Makes the strategy. A server task of a parameter-server cluster serves here for ever."""
    import tensorflow as tf

    if name == "mirrored":
        return tf.distribute.MirroredStrategy()
    _check_cluster(name)
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if name == "multi-worker":
        options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=peer_timeout)
        return tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    if resolver.task_type in ("worker", "ps"):
        spec, task = resolver.cluster_spec(), (resolver.task_type, resolver.task_id)
        tf.distribute.Server(spec, *task, protocol="grpc").join()
    return tf.distribute.ParameterServerStrategy(resolver)


def _check_cluster(name: str) -> None:
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        if config["task"]["type"] == "evaluator":
            raise RuntimeError(
                "TF_CONFIG makes this process the cluster's evaluator, which must not train; "
                "have it run `stepkeeper evaluate RUN --follow`."
            )
        config["cluster"][config["task"]["type"]][int(config["task"]["index"])]
    except (LookupError, TypeError, ValueError):
        example = {
            "cluster": {"worker": ["a:2222", "b:2222"]},
            "task": {"type": "worker", "index": 0},
        }
        raise ValueError(
            f"--strategy {name} needs TF_CONFIG to name a cluster and this process's task in it, "
            f"such as '{json.dumps(example)}'."
        ) from None
