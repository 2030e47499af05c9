import tracemalloc

import numpy as np

from trainers import Run


def test_a_restart_needs_little_more_memory_than_the_checkpoint(tmp_path):
    def loop():
        with Run(tmp_path, {"weights": weights}, quiet=True) as run:
            for _ in run.steps(1):
                for row in weights:
                    row += 1

    weights = [np.zeros(1 << 18, "f4") for _ in range(64)]
    loop()
    weights = [np.zeros(1 << 18, "f4") for _ in range(64)]
    tracemalloc.start()
    loop()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert weights[-1][-1] == 1
    assert peak < 1.25 * (64 << 20)
