"""The bundled models, one a file. Importing this package does not import TensorFlow.

A model's module has:
    Config: A frozen dataclass of what defines a run. Each field is a flag of `stepkeeper train`.
    TARGET: The default argument of `Trainer.train`.
    build(config, /, **options): Returns its `Trainer`, which gets the options. A model with a
        held-out split also takes `test=True`, to evaluate on that instead.
    predict(run, inputs, /, *, ...): Prints what a `Trained` run makes of the inputs.
    forward(state, batch): Optional. The forward pass alone, for `stepkeeper benchmark`. By default
        the state's "model" is called with all parts of the batch but the last.
    check(trainer, report): Optional. Raises if a run is not good enough after `TARGET` steps.
    DOWNLOADS: Optional. For each `Config` field that `--download` fills, the data set's name.
    DISTRIBUTED: Optional. True if it can run under a `tf.distribute` strategy.
    FIXED: Optional. The settings that the first state was made from, which a run cannot change.
"""

import contextlib
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainers.trainer import Trainer

MODELS = {
    "mnist": "Convolutional image classifier",
    "linear": "Linear regression on generated data or a table",
    "ptb": "Word-level LSTM language model",
    "gan": "Convolutional generative adversarial network",
    "colorbot": "Character LSTM from a colour's name to its RGB",
    "spinn": "Shift-reduce TreeLSTM for natural language inference",
    "birnn": "Bidirectional recurrent classifier",
    "denoiser": "U-Net that learns to denoise without clean images",
    "lagrange": "Constrained optimization by descent and ascent",
    "mandelbrot": "Complex state, with no optimizer and no data",
    "autoencoder": "Autoencoder by gradient descent, L-BFGS or K-FAC",
    "lista": "Sparse recovery by learned shrinkage",
    "hypergradient": "Hyperparameters learned by differentiating through training",
}


def load(name: str) -> ModuleType:
    """The module of a bundled model."""
    if name not in MODELS:
        raise ValueError(f"There is no model {name!r}; use one of {', '.join(MODELS)}.")
    return importlib.import_module(f"{__name__}.{name}")


def make_trainer(name: str, config: Any, *, seed: int = 0, **options: Any) -> "Trainer":
    """Seeds and builds a model, and records with its run what is needed to build it again."""
    from trainers.models import configs
    from trainers.seeding import set_seed

    model = load(name)
    set_seed(seed)
    recorded = configs.record(
        name, seed, config, options.get("logdir"), getattr(model, "FIXED", ())
    )
    strategy = options.get("strategy")
    with strategy.scope() if strategy else contextlib.nullcontext():
        return model.build(config, config=recorded, **options)
