"""What every text model shares: a tokenizer, a config, and training defaults."""

import inspect
import os
import warnings
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.ops.tensors import Tensor, dtype_of
from keras_attn.text.batches import count_batches, is_shuffled
from keras_attn.text.framing import warn_of_cuts
from keras_attn.text.graphs import check_backend
from keras_attn.text.tokenizer import PAD
from keras_attn.text.training.checkpoints import with_checkpoint
from keras_attn.text.training.replicas import ReplicatedModel
from keras_attn.training.schedules import WarmupDecay, check_rate_can_be_set
from keras_attn.training.whole_model import WholeModel

register = keras.saving.register_keras_serializable(package="keras_attn")


class NoEffect(UserWarning):
    """An option was given that the rest of the model's options leave unused."""


class WithTokenizer(WholeModel):
    """A model that carries its tokenizer, so that one `.keras` file is all of it."""

    config_keys: ClassVar[tuple[str, ...]] = ()  # The constructor's, kept in attributes.
    tokenizer: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("keras_attn."):
            own = inspect.getfullargspec(cls.__init__)
            cls.config_keys = (*own.args[2:], *own.kwonlyargs)

    def sublayer(self, kind: Callable, name: str, *args: Any, **options: Any) -> Any:
        return kind(*args, name=name, dtype=self.dtype_policy, **options)

    def get_config(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in self.config_keys}
        tokenizer = keras.saving.serialize_keras_object(self.tokenizer)
        return {**super().get_config(), "tokenizer": tokenizer, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Any:
        tokenizer = keras.saving.deserialize_keras_object(config.get("tokenizer"))
        with warnings.catch_warnings(action="ignore", category=NoEffect):  # It holds every option.
            return cls(**{**config, "tokenizer": tokenizer})


class TextModel(WithTokenizer, ReplicatedModel):
    """It is built when it is made. `call` takes token ids, so that XLA never meets a string."""

    task: Any  # One of `heads`: what the model's targets mean.
    input_ranks: ClassVar[tuple[int, ...]] = (2,)  # Of each tensor of ids that `call` takes.
    peak_rate: float  # The default learning rate at the end of the warm-up.
    open_warmup_steps: int  # That warm-up when the length of training is unknown.
    weight_decay: ClassVar[float | None] = None
    defaults_version: ClassVar[int] = 1  # It goes up with a new rate, so that checkpoints resume.
    useful_steps: int  # About how long the model gains from training.
    epoch_range: tuple[int, int]
    fewest_steps = 0  # A small corpus gets up to 20 epochs to reach these.

    def __init__(self, tokenizer: Any, max_length: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_backend(only_warn=True)
        self.tokenizer, self.max_length = tokenizer, checks.size("max_length", max_length)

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
            total_steps: Epochs times batches, over which the default learning rate then decays.
            jit_compile: Off by default, since the model would compile for every shape of batch.
        """
        if optimizer is None:
            steps = checks.optional_size("total_steps", total_steps)
            warmup = self.open_warmup_steps if steps is None else min(steps // 10 + 1, 500)
            rate = WarmupDecay(self.peak_rate, warmup, steps)
            optimizer = self._default_optimizer(rate, epsilon=1e-8, global_clipnorm=1.0)
        elif total_steps is not None:
            raise ValueError(
                "`total_steps` shapes the default optimizer's schedule, so it cannot go with an "
                "`optimizer`. Give yours a `keras_attn.WarmupDecay` as its learning rate."
            )
        metrics = [self.task.accuracy("accuracy")] if metrics is None else metrics
        for name, given in {"metrics": metrics, "weighted_metrics": weighted_metrics}.items():
            kwargs[name] = keras.tree.map_structure(self.task.metric, given)
        super().compile(optimizer, self.task.loss(loss), jit_compile=jit_compile, **kwargs)

    def fit(
        self, *args: Any, checkpoint: str | os.PathLike[str] | None = None, **kwargs: Any
    ) -> Any:
        """Keras's `fit`, which here can also resume, and run on several workers.

        Args:
            checkpoint: A `.keras` file to save after each epoch, and to go on from if it exists.
        """
        options = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        check_ids(options.get("x"), options.get("validation_data"))
        options = self.task.fit_options({"callbacks": None, **options})
        if count_batches(options.get("x")) is not None:
            options.setdefault("shuffle", False)  # Keras warns that it cannot shuffle a dataset.
        if self.compiled:
            check_rate_can_be_set(self.optimizer, options["callbacks"])
            self._check_same_training(options)
            if checkpoint is not None:
                options = with_checkpoint(self, Path(checkpoint).expanduser(), options)
        with self._whole_batches():
            return super().fit(**options)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        options = inspect.signature(super().train_on_batch).bind(*args, **kwargs).arguments
        return super().train_on_batch(**self.task.fit_options(options))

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

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras would skip a custom `compile` when loading, and lose the optimizer's state.
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def quantize(self, mode: str | None = None, config: Any = None, **kwargs: Any) -> None:
        """Keras's `quantize`, in the modes that need no calibration."""
        # Keras would fail only after it has replaced the kernels.
        if (chosen := mode or getattr(config, "mode", None)) in ("gptq", "awq"):
            raise ValueError(f'A text model cannot be calibrated for {chosen!r}. Use "int8".')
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

    def tokenize(self, text: Tensor) -> tuple[Any, Tensor]:
        """Strings to ragged ids cut to `max_length`, and the uncut lengths. Works in a graph."""
        ids = self.tokenizer.tokenize(text)
        return ids[:, : self.max_length], ids.row_lengths()

    def _tokenize_and_warn(self, text: Tensor, what: str = "texts", unit: str = "tokens") -> Any:
        ids, lengths = self.tokenize(text)
        warn_of_cuts(lengths, self.max_length, what, unit)
        return ids

    def _default_optimizer(self, rate: Any, **options: Any) -> keras.Optimizer:
        return keras.optimizers.Adam(rate, beta_2=0.98, weight_decay=self.weight_decay, **options)


def real_tokens(ids: Tensor) -> Tensor:
    check_ids(ids)
    return ops.not_equal(ids, PAD)


def check_ids(*inputs: Any) -> None:
    """Refuse strings in the place of token ids, also in a pandas column, which has `str`."""
    for x in inputs:
        if isinstance(x, np.ndarray | list | tuple):
            check_ids(*(x.flat[:1].tolist() if isinstance(x, np.ndarray) else x[:1]))
        is_text = (ops.is_tensor(x) or keras.backend.is_keras_tensor(x)) and dtype_of(x) == "string"
        if is_text or isinstance(x, str | bytes) or hasattr(x, "str"):
            raise ValueError(
                "A text model's `call` takes token ids, but got strings. Train on "
                "`model.dataset(...)`, and predict with `model.classify` or `model.translate`."
            )


def warn_if_unused(name: str, given: Any, other: str) -> None:
    if given:
        warnings.warn(f"`{name}` has no effect with {other}. Leave it out.", NoEffect, stacklevel=3)
