"""What preprocessing layers learn in `adapt` is saved, though no variable holds it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from checkpointing import MismatchError, warm_start
from tests.checkpointing.helpers import Box, load, save

WORDS = ["b", "a", "a", "é", "a long one", "é", "é"]
CASES = {
    "strings": (layers.StringLookup, WORDS, ["x", "y", "y"]),
    "multi-hot": (lambda: layers.StringLookup(output_mode="multi_hot"), WORDS, ["x"]),
    "integers": (layers.IntegerLookup, [7, 2**40, 2**40, -3], [7, 7, 2**40, -3]),
    "text": (layers.TextVectorization, ["the cat", "the dog sat"], ["sat sat", "cat dog the"]),
    "bins": (lambda: layers.Discretization(num_bins=3), [0.1, 0.5, 2.0, 7.0], [1.0, 9.0, 20.0]),
}


def adapted(make, data):
    layer = make()
    layer.adapt(np.array(data))
    return layer


@pytest.mark.parametrize("case", CASES)
def test_a_fresh_layer_gets_the_table_and_one_with_another_refuses(tmp_path, case):
    make, data, other_data = CASES[case]
    original, inputs = adapted(make, data), tf.constant(data + other_data)
    save(tmp_path, {"layer": original, "w": tf.Variable(1)})

    for layer in (make(), adapted(make, data)):
        load(tmp_path, {"layer": layer, "w": tf.Variable(0)})
        np.testing.assert_array_equal(layer(inputs), original(inputs))

    other = {"layer": adapted(make, other_data), "w": tf.Variable(0)}
    before = other["layer"](inputs)
    with pytest.raises(MismatchError, match=r"'layer/.*another"):
        load(tmp_path, other)
    assert int(other["w"]) == 0
    assert list(warm_start(other, tmp_path, skip="layer").loaded) == ["w"]
    np.testing.assert_array_equal(other["layer"](inputs), before)


def test_an_inverted_vocabulary_comes_back_inside_a_model(tmp_path):
    def model(**options):
        return keras.Sequential([layers.StringLookup(invert=True, **options)])

    save(tmp_path, {"model": model(vocabulary=["b", "c", "a"])})
    load(tmp_path, {"model": (fresh := model())})

    assert fresh.layers[0](tf.constant([3, 1, 2])).numpy().tolist() == [b"a", b"b", b"c"]


def test_a_restore_that_fails_later_leaves_fresh_layers_fresh(tmp_path):
    class Picky(Box):
        def load_state_dict(self, contents):
            if contents:
                raise ValueError("no")

    saved = [adapted(*CASES[case][:2]) for case in ("strings", "bins")]
    save(tmp_path, {"a": saved, "z": [[Box(x=1)]]})
    fresh = [CASES[case][0]() for case in ("strings", "bins")]

    with pytest.raises(MismatchError, match="'z/0/0' refused"):
        load(tmp_path, {"a": fresh, "z": [[Picky()]]})

    assert (fresh[0].get_vocabulary(), fresh[1].bin_boundaries) == (["[UNK]"], None)


def test_tf_idf_is_refused_until_it_is_adapted(tmp_path):
    def make():
        return layers.TextVectorization(output_mode="tf_idf")

    save(tmp_path, {"layer": adapted(make, WORDS)})

    with pytest.raises(MismatchError, match="idf_weights"):
        load(tmp_path, {"layer": make()})
    assert load(tmp_path, {"layer": adapted(make, WORDS)}) == 0
