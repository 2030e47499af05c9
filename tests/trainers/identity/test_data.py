"""Data that has changed is refused, even by a finished run, and data that has moved is not."""

import shutil

import pytest

from tests.trainers.identity.scripts import HEAD, bits, edited, start
from trainers import ChangedError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TAIL = """
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
result = fit(model, data, epochs=TARGET, steps_per_epoch=3, verbose=0, shuffle=False, **RUN)
"""
KINDS = {
    "tf.data": """
rows = tf.data.Dataset.from_tensor_slices((x, y))
data = rows.shuffle(24).map(lambda a, b: (a * 0.5, b)).batch(8).repeat()
""",
    "from_generator": """
def rows():
    for i in range(0, 24, 8):
        yield x[i : i + 8] * 0.5, y[i : i + 8]
spec = tf.TensorSpec([8, 4]), tf.TensorSpec([8, 1])
data = tf.data.Dataset.from_generator(rows, output_signature=spec).repeat()
""",
    "generator": """
def rows(x, y):
    while True:
        for i in range(0, 24, 8):
            yield x[i : i + 8] * 0.5, y[i : i + 8]
data = rows(x, y)
""",
    "PyDataset": """
class Rows(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.order = x, y, np.arange(24)
    def __len__(self):
        return 3
    def __getitem__(self, i):
        rows = self.order[8 * i : 8 * i + 8]
        return self.x[rows] * 0.5, self.y[rows]
    def on_epoch_end(self):
        np.random.shuffle(self.order)
data = Rows(x, y)
""",
    "DataLoader": """
import torch
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 24
    def __getitem__(self, i):
        return x[i] * 0.5, y[i]
data = torch.utils.data.DataLoader(Rows(), 8, shuffle=True)
""",
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_contents_or_another_function_are_refused(kind, tmp_path):
    if kind == "DataLoader":
        pytest.importorskip("torch")
    script = HEAD + KINDS[kind] + TAIL
    start(tmp_path, script)

    for edit in [("* 0.5", "* 0.25"), ("* 2", "* 2; y[21] = 0")]:
        with pytest.raises(ChangedError, match=r"data.* has changed"):
            start(tmp_path, edited(script, *edit))

    assert bits(start(tmp_path, script, 2)) == bits(start(tmp_path, script, 2, logdir="unbroken"))


FILES = """
def parse(line):
    row = tf.strings.to_number(tf.strings.split(line, ","))
    return tf.reshape(row[:4], [4]), tf.reshape(row[4:], [1])
names = tf.data.Dataset.list_files(str(FOLDER / "here/*.csv"))
data = names.interleave(tf.data.TextLineDataset, 2).map(parse).batch(4).repeat()
"""


def test_files_may_move_but_not_change(tmp_path):
    (tmp_path / "here").mkdir()
    for name in "abc":
        (tmp_path / f"here/{name}.csv").write_text(f"1,2,3,0.{ord(name)},5\n" * 4)
    start(tmp_path, HEAD + FILES + TAIL, config={"data": str(tmp_path / "here")})
    shutil.move(tmp_path / "here", tmp_path / "there")
    script = edited(HEAD + FILES + TAIL, "here/", "there/")
    config = {"data": str(tmp_path / "there")}

    assert start(tmp_path, script, 2, config=config)["result"].epoch == [0, 1]

    (tmp_path / "there/c.csv").write_text("1,2,3,0.99,5\n" * 3 + "1,2,3,0.99,6\n")
    with pytest.raises(ChangedError, match="data"):
        start(tmp_path, script, 2, config=config)


def test_speeding_a_pipeline_up_is_no_change(tmp_path):
    script = HEAD + KINDS["tf.data"] + TAIL
    start(tmp_path, script)

    faster = edited(script, "b)).batch(8).repeat()", "b), 2).batch(8).repeat().prefetch(2)")

    assert bits(start(tmp_path, faster, 2)) == bits(start(tmp_path, script, 2, logdir="unbroken"))


RACE = """
def rows():
    while True:
        yield np.random.normal(size=(8, 4)), np.random.rand(8, 1)
spec = tf.TensorSpec([8, 4]), tf.TensorSpec([8, 1])
data = tf.data.Dataset.from_generator(rows, output_signature=spec).prefetch(4)
other = tf.data.Dataset.from_generator(rows, output_signature=spec).prefetch(4)
"""


def test_training_and_validation_that_draw_from_numpy_do_not_race(tmp_path):
    tail = edited(TAIL, "verbose=0", "verbose=0, validation_data=other, validation_steps=2")
    unbroken = start(tmp_path, HEAD + RACE + tail, 6, logdir="unbroken")

    start(tmp_path, HEAD + RACE + tail, 3)
    resumed = start(tmp_path, HEAD + RACE + tail, 6)

    assert bits(resumed) == bits(unbroken)
    assert resumed["result"].history == unbroken["result"].history
