"""Times `stepkeeper train` under each strategy, and on S3, against one device and a local folder.

    scripts/benchmark scale

All processes share this machine's cores, so the figures are each form's overhead, and no gain from
more hardware. A step's time comes from the summaries' clocks, after the first summary, and includes
hooks and saves. TensorFlow's servers listen on every interface, so all of it runs in a network
namespace that has only loopback. S3 is a SeaweedFS server there.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import tempfile

from summaries import read_run
from tests.support import s3
from tests.support.jobs import ISOLATED

MODELS = {
    "linear": "--steps 1000 --log-every 100 --save-every 500",
    "mnist": "--steps 100 --log-every 20 --save-every 50 --evaluate-every 1000",
}
WORKERS = {"worker": ["127.0.0.1:2001", "127.0.0.1:2002"]}
SERVERS = {"chief": ["127.0.0.1:2000"], "ps": ["127.0.0.1:2003"], **WORKERS}
FORMS = {
    "One device": (None, {}),
    "Mirrored, 2 logical CPUs": ("mirrored", {}),
    "Multi-worker, 2 processes": ("multi-worker", WORKERS),
    "Parameter server, 2 workers": ("parameter-server", SERVERS),
}


def task(arguments: list[str], cluster: dict, kind: str, index: int) -> None:
    import tensorflow as tf

    from trainers import cli

    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if cluster:
        role = {"type": kind, "index": index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": role})
    elif "mirrored" in arguments:
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        plain = tf.distribute.MirroredStrategy
        tf.distribute.MirroredStrategy = lambda: plain(["CPU:0", "CPU:1"])
    raise SystemExit(cli.main(arguments))


def milliseconds(model: str, logdir: str, strategy: str | None, cluster: dict) -> float:
    arguments = ["train", model, *MODELS[model].split(), "--logdir", logdir]
    arguments += ["--strategy", strategy] if strategy else []
    roles = [(kind, i) for kind in cluster for i, _ in enumerate(cluster[kind])] or [("chief", 0)]
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=task, args=(arguments, cluster, *role)) for role in roles]
    for process in processes:
        process.start()
    processes[0].join()
    for process in processes:
        process.kill()
        process.join()
    if processes[0].exitcode:
        raise RuntimeError(f"stepkeeper {' '.join(arguments)} failed.")
    loss = read_run(f"{logdir}/train").scalars("loss")
    return 1e3 * (loss.wall_times[-2] - loss.wall_times[0]) / (loss.steps[-2] - loss.steps[0])


def main() -> None:
    if sys.argv[1:] != ["isolated"]:
        if sys.argv[1:]:
            sys.exit(__doc__)
        again = [sys.executable, "-m", __spec__.name, "isolated"]
        os.execvp(ISOLATED[0], [*ISOLATED, *again])

    print("| A step with | " + " | ".join(f"`{model}`" for model in MODELS) + " |\n|---|--:|--:|")
    base = {}

    def row(name: str, folder: str, *form) -> None:
        times = {model: milliseconds(model, f"{folder}/{model}", *form) for model in MODELS}
        cells = [f"{t:.2f} ms ({t / base.setdefault(model, t):.2f}x)" for model, t in times.items()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    with contextlib.ExitStack() as stack:
        for name, form in FORMS.items():
            row(name, stack.enter_context(tempfile.TemporaryDirectory()), *form)
        if s3.find_program():
            row("One device, on S3", stack.enter_context(s3.S3Server()).url(), None, {})


if __name__ == "__main__":
    main()
