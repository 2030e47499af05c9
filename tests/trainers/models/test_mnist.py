from PIL import Image

from tests.trainers.models.cases import Case
from trainers import cli, models
from trainers.datasets import idx


def picture(folder):
    Image.fromarray(idx.load().test_images[0]).save(folder / "picture.png")
    return [str(folder / "picture.png")]


CASE = Case(
    config={"filters": (4, 4), "hidden": 32, "batch_size": 32, "learning_rate": 0.02},
    steps=80,
    learned=lambda runs: runs["eval"].scalars("accuracy").values[-1] > 0.45,
    tags={
        "train/loss": "scalar",
        "train/accuracy": "scalar",
        "train/weights/sequential/conv2d/kernel": "histogram",
        "eval/accuracy": "scalar",
        "eval/misclassified": "image",
    },
    predict=picture,
    prints=r"picture\.png\t\w.*\t[01]\.\d{3}",
)


def test_predict_sees_dark_ink_on_white_as_the_training_images(tmp_path, capsys):
    config = models.load("mnist").Config(**CASE.config)
    models.make_trainer("mnist", config, logdir=tmp_path / "run", hooks=[]).train(steps=20)
    pixels = idx.load().test_images[0]
    Image.fromarray(pixels).save(tmp_path / "light.png")
    Image.fromarray(255 - pixels).save(tmp_path / "dark.png")
    paths = [str(tmp_path / name) for name in ("run", "light.png", "dark.png")]

    assert cli.main(["predict", *paths]) == 0

    light, dark = (line.split("\t")[1:] for line in capsys.readouterr().out.splitlines())
    assert light == dark
