"""What every text model shares: a tokenizer, a config, training defaults, batched prediction."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor
from keras_attn.text.batches import count_batches, is_shuffled
from keras_attn.text.models.checks import NoEffect, check_ids
from keras_attn.text.predicting import check_backend, warn_of_cuts
from keras_attn.text.tokenizer import PAD
from keras_attn.text.training import replicas
from keras_attn.text.training.checkpoints import with_checkpoint
from keras_attn.training.schedules import WarmupDecay, check_rate_can_be_set
from keras_attn.training.whole_model import WholeModel


class TextModel(WholeModel):
    """A model that carries its tokenizer, so that one `.keras` file is all of it.

    `call` takes token ids. Strings stay in `dataset` and the methods that predict, where XLA
    never meets them. A model is built when it is made.

    Attributes:
        config_keys: The constructor's arguments, each kept in an attribute of its name. Those of
            this library's models are read from their signatures.
        peak_rate: The default learning rate at the end of the warm-up.
        weight_decay: That of the default optimizer.
        open_warmup_steps: The default warm-up when the length of training is unknown.
        useful_steps, epoch_range: About how long the model gains from training.
        fewest_steps: A small corpus gets up to 20 epochs to reach these.
        defaults_version: Goes up when a default rate changes, so that older checkpoints resume.
        input_ranks: The rank of each tensor of ids that `call` takes.
    """

    config_keys: ClassVar[tuple[str, ...]] = ()
    peak_rate: float
    open_warmup_steps: int
    weight_decay: ClassVar[float | None] = None
    useful_steps: int
    epoch_range: tuple[int, int]
    fewest_steps = 0
    defaults_version: ClassVar[int] = 1
    input_ranks: ClassVar[tuple[int, ...]] = (2,)
    train_function: Callable | None
    test_function: Callable | None
    _in_loop = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("keras_attn."):
            own = inspect.getfullargspec(cls.__init__)
            cls.config_keys = (*own.args[2:], *own.kwonlyargs)

    def __init__(self, tokenizer: Any, max_length: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_backend(only_warn=True)
        self.tokenizer = tokenizer
        self.max_length = checks.size("max_length", max_length)

    @property
    def task(self) -> Any:
        """One of `heads`: what the model's targets mean."""
        raise NotImplementedError

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        metrics: Any = None,
        weighted_metrics: Any = None,
        total_steps: int | None = None,
        jit_compile: bool | str = False,
        **kwargs: Any,
    ) -> None:
        """Keras's `compile`, with good defaults for whatever is left out.

        Args:
            total_steps: Epochs times batches. With it, the default learning rate decays to the
                end of training, which gives a better model.
            jit_compile: Off by default, since the whole model would compile again for every shape
                of batch. On a GPU, the layers still compile their own attention.
        """
        if optimizer is None:
            steps = checks.optional_size("total_steps", total_steps)
            warmup = self.open_warmup_steps if steps is None else min(steps // 10 + 1, 500)
            optimizer = self._default_optimizer(WarmupDecay(self.peak_rate, warmup, steps))
        elif total_steps is not None:
            raise ValueError(
                "`total_steps` shapes the default optimizer's schedule, so it cannot go with an "
                "`optimizer`. Give yours a `keras_attn.WarmupDecay` as its learning rate."
            )
        adapted = functools.partial(keras.tree.map_structure, self.task.metric)
        super().compile(
            optimizer=optimizer,
            loss=self.task.loss(loss),
            metrics=[self.task.accuracy()] if metrics is None else adapted(metrics),
            weighted_metrics=adapted(weighted_metrics),
            jit_compile=jit_compile,
            **kwargs,
        )

    def fit(
        self, *args: Any, checkpoint: str | os.PathLike[str] | None = None, **kwargs: Any
    ) -> Any:
        """Keras's `fit`, which here can also resume, and run on several workers.

        Args:
            checkpoint: A `.keras` file in which to save the state of training after each epoch.
                If it exists, training goes on from it as though it had never stopped.
        """
        options = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        check_ids(options.get("x"))
        check_ids(options.get("validation_data"))
        if self.compiled:
            check_rate_can_be_set(self.optimizer, options.get("callbacks"))
        options = self.task.fit_options(options)
        if count_batches(options.get("x")) is not None:
            options.setdefault("shuffle", False)  # Keras warns that it cannot shuffle a dataset.
        if self.compiled and self._replicated:
            replicas.check_same_training(self, options)
        if self.compiled and checkpoint is not None:
            options = with_checkpoint(self, Path(checkpoint).expanduser(), options)
        with self._whole_batches():
            return super().fit(**options)

    def train_on_batch(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        class_weight: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given = {"x": x, "y": y, "sample_weight": sample_weight, "class_weight": class_weight}
        options = self.task.fit_options(given)
        weights = (options["sample_weight"], options["class_weight"])
        return super().train_on_batch(x, y, *weights, *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        check_ids(x)
        with self._whole_batches():
            return super().evaluate(x, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        check_ids(x)
        if is_shuffled(x):
            raise ValueError(
                "This dataset shuffles its rows, so no prediction could be matched to its text. "
                "Make it with `shuffle=False`, or call `probabilities`, `classify` or `translate`."
            )
        return super().predict(x, *args, **kwargs)

    @property
    def distribute_strategy(self) -> Any:
        strategy = super().distribute_strategy
        return replicas.WholeBatches(strategy) if self._in_loop else strategy

    def make_train_function(self, force: bool = False) -> None:
        if not self._replicated:
            super().make_train_function(force)
        elif force or self.train_function is None:
            strategy = super().distribute_strategy
            self.train_function = replicas.steps_function(self, strategy, training=True)

    def make_test_function(self, force: bool = False) -> None:
        if not self._replicated:
            super().make_test_function(force)
        elif force or self.test_function is None:
            strategy = super().distribute_strategy
            self.test_function = replicas.steps_function(self, strategy, training=False)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras would skip a custom `compile` when loading, and lose the optimizer's state.
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def quantize(self, mode: str | None = None, config: Any = None, **kwargs: Any) -> None:
        """Keras's `quantize`, in the modes that need no calibration."""
        if mode in ("gptq", "awq"):  # Keras would fail only after it has replaced the kernels.
            raise ValueError(f'A text model cannot be calibrated for {mode!r}. Use "int8".')
        super().quantize(mode, config, **kwargs)

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Keras's `export`, of `call` on token ids. `keras_attn.export` takes raw strings."""
        if input_signature is None:  # Keras would infer floats, of the first call's length.
            specs = [keras.InputSpec("int32", (None,) * rank) for rank in self.input_ranks]
            input_signature = [tuple(specs)] if len(specs) > 1 else specs
        super().export(filepath, format, verbose, input_signature, **kwargs)

    def suggest_epochs(self, batches: Sized) -> int:
        """A good number of epochs over `batches`: more for a small corpus than for a large one."""
        usual = np.clip(round(self.useful_steps / len(batches)), *self.epoch_range)
        return int(max(usual, min(round(self.fewest_steps / len(batches)), 20)))

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "tokenizer": keras.saving.serialize_keras_object(self.tokenizer),
            **{key: getattr(self, key) for key in self.config_keys},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "TextModel":
        tokenizer = keras.saving.deserialize_keras_object(config.get("tokenizer"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NoEffect)  # A config holds every option.
            return cls(**{**config, "tokenizer": tokenizer})

    @property
    def _replicated(self) -> bool:
        return backend.on("tensorflow") and self.distribute_strategy.num_replicas_in_sync > 1

    @contextmanager
    def _whole_batches(self) -> Iterator[None]:
        before, self._in_loop = self._in_loop, self._replicated
        try:
            yield
        finally:
            self._in_loop = before

    def _default_optimizer(self, rate: Any) -> keras.Optimizer:
        return keras.optimizers.Adam(
            rate, beta_2=0.98, epsilon=1e-8, weight_decay=self.weight_decay, global_clipnorm=1.0
        )

    def sublayer(self, kind: Callable, name: str, *args: Any, **options: Any) -> Any:
        """A named sublayer with this model's precision."""
        return kind(*args, name=name, dtype=self.dtype_policy, **options)

    def tokenize(self, text: Tensor) -> tuple[Any, Tensor]:
        """Strings to ragged ids cut to `max_length`, and each row's length before the cut.

        An export holds this same function, so it must work inside a graph.
        """
        ids = self.tokenizer.tokenize(text)
        return ids[:, : self.max_length], ids.row_lengths()

    def _tokenize_and_warn(self, text: Tensor, what: str = "texts", unit: str = "tokens") -> Any:
        """The ids of `tokenize`, with a warning that counts the rows that were cut."""
        ids, lengths = self.tokenize(text)
        warn_of_cuts(lengths, self.max_length, what, unit)
        return ids


def real_tokens(ids: Tensor) -> Tensor:
    """The padding mask of token ids."""
    check_ids(ids)
    return ops.not_equal(ids, PAD)
