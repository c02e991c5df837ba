"""What a test runs in a new process: `worker_script.py STEP ...`, each step in JSON.

Several steps share a process because importing TensorFlow is much of their cost.
"""

import contextlib
import functools
import io
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import keras
import tensorflow as tf

import keras_attn
from keras_attn.text.training.workers import choose_strategy, is_chief

EXAMPLES = Path(__file__).parents[2] / "examples"


def two_devices():
    processor = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_visible_devices([], "GPU")
    tf.config.set_logical_device_configuration(
        processor, [tf.config.LogicalDeviceConfiguration()] * 2
    )


def train_small_models(*kinds):
    strategy = choose_strategy()
    import light_models

    assert strategy.num_replicas_in_sync == 2
    with strategy.scope():
        results = {kind: light_models.train(kind) for kind in kinds}
    Path("results.json").write_text(json.dumps(results))


def draw_on_each_replica():
    strategy = choose_strategy()
    from light_models import LABELS, TEXTS, SmallClassifier

    class Drawer(SmallClassifier):
        def build(self, input_shape=None):
            self.seeds = keras.random.SeedGenerator(0)
            self.draw, self.square = (keras.metrics.Mean(name) for name in ("draw", "square"))
            super().build(input_shape)

        def train_step(self, data):
            number = keras.random.uniform((), seed=self.seeds)
            self.draw.update_state(number)
            self.square.update_state(number**2)
            return {}

    with strategy.scope():
        model = Drawer()
        model.compile()
    logs = model.fit(model.dataset(TEXTS[:2], LABELS[:2]), verbose=0).history
    Path("variance.json").write_text(json.dumps(logs["square"][0] - logs["draw"][0] ** 2))


def disagree(about):
    """Train with something that is each worker's own, and write down the error."""
    strategy = choose_strategy()
    from light_models import LABELS, TEXTS, SmallClassifier

    own = int(is_chief(strategy))
    with strategy.scope():
        model = SmallClassifier(dropout=0.1 + own / 2 if about == "dropout" else 0)
        model.compile("sgd")
    try:
        model.fit(model.dataset(TEXTS[own : own + 2], LABELS[:2]), verbose=0)
    except (ValueError, tf.errors.OpError) as error:
        Path(f"{about}.txt").write_text(str(error))


def no_graph_rewriting():
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


def save_time():
    """For the examples that follow: no graph rewriting, and documents that need no RNN."""
    no_graph_rewriting()
    documents = keras_attn.DocumentClassifier
    documents.for_corpus = functools.partial(documents.for_corpus, encoder=None)


def no_export():
    keras_attn.export = lambda model, folder, **search: None


def die_in_the_second_epoch():
    def die(self, batch, logs=None):
        if not is_chief(choose_strategy()) and self.model.history.epoch:
            os.kill(os.getpid(), signal.SIGKILL)

    keras_attn.KeepBest.on_train_batch_end = die


def example(name, *arguments):
    sys.argv = [name, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    Path(name).with_suffix(".txt").write_text(printed.getvalue(), "utf-8")


for name, *arguments in map(json.loads, sys.argv[1:]):
    globals()[name](*arguments)
