"""A step of `fit` or `evaluate` on several replicas that equals the step on one.

Keras's own averages the replicas' mean losses however many tokens each has, clips each replica's
gradient before they are summed, and fails with several workers. Here every replica sees the whole
batch, runs the model's own `train_step` on every n-th row of it, and counts for what it holds.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from keras_attn.ops.tensors import Tensor
from keras_attn.text.batches import count_batches
from keras_attn.text.tokenizer import PAD
from keras_attn.text.training import workers
from keras_attn.text.training.checkpoints import describe, seed_states
from keras_attn.training.losses import loss_terms


class WholeBatches:
    """Stands in for a strategy inside `fit` and `evaluate`, so that Keras divides no batch."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy

    def experimental_distribute_dataset(self, dataset: Any) -> Any:
        return dataset

    def run(self, function: Callable, args: tuple = ()) -> Any:
        return function(*args)  # For a callback that calls `predict`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)


def check_same_training(model: keras.Model, options: dict[str, Any]) -> None:
    """Refuse workers whose calls of `fit` differ, since one would wait for ever for another."""
    if not workers.has_peers(model.distribute_strategy):
        return
    facts = {
        **describe(model),
        **{name: options.get(name) for name in ("epochs", "initial_epoch", "steps_per_epoch")},
        "training batches": count_batches(options.get("x")),
        "validation batches": count_batches(options.get("validation_data")),
    }
    if differing := workers.disagreements(model.distribute_strategy, facts):
        raise ValueError(
            f"The workers differ in {', '.join(differing)}. Each must make the same model from "
            "the same data, and pass all of that data to `fit`."
        )


def steps_function(model: keras.Model, strategy: Any, *, training: bool) -> Callable:
    """A `train_function` or `test_function`: from an iterator of whole batches to logs."""
    import tensorflow as tf

    def step(batch: Any) -> dict[str, Tensor]:
        with strategy.scope():
            return _SharedStep(model, strategy, batch).run(training)

    graph = tf.function(step, reduce_retracing=True, autograph=False)

    def steps(iterator: Iterator) -> dict[str, Tensor]:
        run: Callable = step if model.run_eagerly else graph
        if not model.run_eagerly and isinstance(iterator, tf.data.Iterator):
            run = graph.get_concrete_function(iterator.element_spec)  # One trace for all shapes.
        logs = [run(batch) for batch in itertools.islice(iterator, model.steps_per_execution)]
        if not logs:
            raise StopIteration
        return logs[-1]

    return steps


class _SharedStep:
    """One batch's step. Keras divides each replica's mean loss by n, so the weights average 1."""

    def __init__(self, model: keras.Model, strategy: Any, batch: Any) -> None:
        import tensorflow as tf

        self.model, self.strategy, self.batch = model, strategy, batch
        self.count = strategy.num_replicas_in_sync
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        self.ids = keras.tree.flatten(x)[0]
        self.rows = tf.shape(self.ids)[0]

        terms = loss_terms(model.loss, y, sample_weight)
        if terms is None:
            self.loss_weights = tf.cast(tf.range(self.count) < self.rows, tf.float32)
        else:
            self.loss_weights = self._weigh(terms)
        # What layers add to the loss is a mean over the rows that are not empty.
        filled = tf.reduce_any(tf.reshape(self.ids != PAD, (self.rows, -1)), axis=1)
        self.layer_weights = self._weigh(tf.cast(filled, tf.float32))

    def run(self, training: bool) -> dict[str, Tensor]:
        with ExitStack() as stack:
            stack.enter_context(_wrapped(self.model, "compute_loss", self._compute_loss))
            if training:
                optimizer = self.model.optimizer
                inner = getattr(optimizer, "inner_optimizer", optimizer)
                stack.enter_context(_wrapped(optimizer, "apply", self._apply))
                # Keras has no public way to say that gradients are already summed.
                stack.enter_context(_wrapped(inner, "_all_reduce_sum_gradients", lambda _, x: x))
            logs = self.strategy.run(functools.partial(self._run_replica, training))
        first = self.strategy.experimental_local_results(logs)[0]
        return {**first, **self.model.get_metrics_result()}

    def _weigh(self, terms: Tensor) -> Tensor:
        """From each row's number of terms in a mean, n times each replica's share of them."""
        import tensorflow as tf

        held = tf.math.unsorted_segment_sum(terms, tf.range(self.rows) % self.count, self.count)
        total = tf.reduce_sum(held)
        return self.count * tf.where(total > 0, held / total, tf.one_hot(0, self.count))

    def _run_replica(self, training: bool) -> dict[str, Tensor]:
        import tensorflow as tf

        if workers.has_peers(self.strategy):
            self._check_same_batch()
        # A replica that the batch does not reach repeats a row, which then counts for nothing.
        mine = tf.range(tf.minimum(_replica(), self.rows - 1), self.rows, self.count)
        share = keras.tree.map_structure(
            lambda part: None if part is None else tf.gather(part, mine), self.batch
        )
        with self._weighted_metrics(tf.size(mine)):
            if not training:
                return self.model.test_step(share)
            with self._own_seeds():
                return self.model.train_step(share)

    def _compute_loss(self, compute_loss: Callable, *args: Any, **kwargs: Any) -> Tensor:
        """`_apply` weighs the whole loss, so this makes up the difference for the layers' part."""
        import tensorflow as tf

        loss = compute_loss(*args, **kwargs)
        ratio = tf.math.divide_no_nan(self.layer_weights, self.loss_weights)[_replica()]
        for term in self.model.losses:
            total = tf.cast(tf.reduce_sum(term), loss.dtype)
            loss += tf.cast((ratio - 1) / self.count, loss.dtype) * total
        return loss

    def _apply(self, apply: Callable, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        """Sum the gradients before the optimizer clips them or looks for overflow."""
        import tensorflow as tf

        weight = self.loss_weights[_replica()]
        present = [tf.scalar_mul(tf.cast(weight, g.dtype), g) for g in gradients if g is not None]
        summed = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
        return apply([None if g is None else next(summed) for g in gradients], *args, **kwargs)

    @contextmanager
    def _weighted_metrics(self, own_rows: Tensor) -> Iterator[None]:
        """Rescale what the step adds to this replica's metrics, so that their sums are right."""
        import tensorflow as tf

        variables = [variable for metric in self.model.metrics for variable in metric.variables]
        before = [tf.identity(variable.value) for variable in variables]
        yield
        # Keras adds the loss to its running total once for each of the replica's rows.
        total = next(metric.total for metric in self.model.metrics if metric.name == "loss")
        spread = tf.cast(self.rows / (own_rows * self.count), tf.float32)
        for variable, old in zip(variables, before, strict=True):
            new = tf.identity(variable.value)
            if variable is total:
                new = old + (new - old) * tf.cast(self.loss_weights[_replica()] * spread, old.dtype)
            variable.assign(tf.where(_replica() < self.rows, new, old))

    @contextmanager
    def _own_seeds(self) -> Iterator[None]:
        """Give each replica its own dropout, though the seeds' variables are mirrored."""
        import tensorflow as tf

        offset = tf.stack([_replica(), 0])
        for state in seed_states(self.model):
            state.assign(state.value + tf.cast(offset, state.dtype))
        yield
        for state in seed_states(self.model):
            state.assign(state.value - tf.cast(offset, state.dtype))

    def _check_same_batch(self) -> None:
        import tensorflow as tf

        ids = tf.reshape(tf.cast(self.ids, tf.int64), [-1])
        places = tf.range(1, tf.size(ids, tf.int64) + 1)
        checksum = tf.cast(tf.reduce_sum(ids * places) % 4093, tf.float32)  # Sums stay exact.
        tf.debugging.assert_equal(
            tf.distribute.get_replica_context().all_reduce("SUM", checksum),
            checksum * self.count,
            "The workers have different batches. Give each the whole dataset, and call "
            "`keras.utils.set_random_seed` with the same number on each before making it.",
        )


def _replica() -> Tensor:
    import tensorflow as tf

    return tf.convert_to_tensor(tf.distribute.get_replica_context().replica_id_in_sync_group)


@contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable) -> Iterator[None]:
    """For a while, turn calls of one object's method into `wrapper(method, ...)`."""
    vars(owner)[name] = functools.partial(wrapper, getattr(owner, name))
    try:
        yield
    finally:
        del vars(owner)[name]
