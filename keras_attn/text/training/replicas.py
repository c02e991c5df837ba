"""A step of `fit` or `evaluate` on several replicas that equals the step on one.

Keras's own averages the replicas' mean losses however many tokens each has, clips each replica's
gradient before they are summed, and fails with several workers. Here every replica sees the whole
batch, runs the model's own `train_step` on every n-th row of it, and counts for what it holds.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras

from keras_attn.ops.tensors import Tensor
from keras_attn.text.batches import count_batches
from keras_attn.text.graphs import tf
from keras_attn.text.tokenizer import PAD
from keras_attn.text.training import workers
from keras_attn.text.training.checkpoints import describe, inner_optimizer, seed_states
from keras_attn.training.losses import loss_terms


class ReplicatedModel(keras.Model):
    """Its `fit` and `evaluate` must run inside `_whole_batches`."""

    train_function: Callable | None
    test_function: Callable | None
    _in_loop = False

    @property
    def distribute_strategy(self) -> Any:
        strategy = super().distribute_strategy
        return _WholeBatches(strategy) if self._in_loop else strategy

    def make_train_function(self, force: bool = False) -> None:
        if not self._replicated:
            super().make_train_function(force)
        elif force or self.train_function is None:
            self.train_function = self._steps_function(training=True)

    def make_test_function(self, force: bool = False) -> None:
        if not self._replicated:
            super().make_test_function(force)
        elif force or self.test_function is None:
            self.test_function = self._steps_function(training=False)

    @property
    def _replicated(self) -> bool:
        on_tensorflow = keras.backend.backend() == "tensorflow"
        return on_tensorflow and super().distribute_strategy.num_replicas_in_sync > 1

    def _whole_batches(self) -> Any:
        return overriding(self, _in_loop=self._replicated)

    def _check_same_training(self, options: dict[str, Any]) -> None:
        """Refuse workers whose calls of `fit` differ, since one would wait for ever for another."""
        if not (self._replicated and workers.has_peers(self.distribute_strategy)):
            return
        facts = {name: options.get(name) for name in ("epochs", "initial_epoch", "steps_per_epoch")}
        facts["training batches"] = count_batches(options.get("x"))
        facts["validation batches"] = count_batches(options.get("validation_data"))
        if differing := workers.disagreements(self.distribute_strategy, describe(self) | facts):
            raise ValueError(
                f"The workers differ in {', '.join(differing)}. Each must make the same model from "
                "the same data, and pass all of that data to `fit`."
            )

    def _steps_function(self, training: bool) -> Callable:
        """A `train_function` or `test_function`: from an iterator of whole batches to logs."""
        strategy = super().distribute_strategy

        def step(batch: Any) -> dict[str, Tensor]:
            with strategy.scope():
                return _SharedStep(self, strategy, batch).run(training)

        graph = tf.function(step, reduce_retracing=True, autograph=False)

        def steps(iterator: Iterator) -> dict[str, Tensor]:
            run: Callable = step if self.run_eagerly else graph
            if not self.run_eagerly and isinstance(iterator, tf.data.Iterator):
                run = graph.get_concrete_function(iterator.element_spec)  # One for all shapes.
            if not (logs := [run(x) for x in itertools.islice(iterator, self.steps_per_execution)]):
                raise StopIteration
            return logs[-1]

        return steps


class _WholeBatches(NamedTuple):
    """Stands in for a strategy inside `fit` and `evaluate`, so that Keras divides no batch."""

    strategy: Any

    def experimental_distribute_dataset(self, dataset: Any) -> Any:
        return dataset

    def run(self, function: Callable, args: tuple = ()) -> Any:
        return function(*args)  # For a callback that calls `predict`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.strategy, name)


class _SharedStep:
    """One batch's step. Keras divides each replica's mean loss by n, so the weights average 1."""

    def __init__(self, model: keras.Model, strategy: Any, batch: Any) -> None:
        self.model, self.strategy, self.batch = model, strategy, batch
        self.count = strategy.num_replicas_in_sync
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        self.ids = keras.tree.flatten(x)[0]
        self.rows = tf.shape(self.ids)[0]
        if (terms := loss_terms(model.loss, y, sample_weight)) is None:
            self.loss_weights = tf.cast(tf.range(self.count) < self.rows, tf.float32)
        else:
            self.loss_weights = self._weigh(terms)
        # What layers add to the loss is a mean over the rows that are not empty.
        filled = tf.reduce_any(tf.reshape(self.ids != PAD, (self.rows, -1)), axis=1)
        self.layer_weights = self._weigh(tf.cast(filled, tf.float32))

    def run(self, training: bool) -> dict[str, Tensor]:
        model = self.model
        with (
            overriding(model, compute_loss=partial(self._compute_loss, model.compute_loss)),
            overriding(model.optimizer, apply=partial(self._apply, model.optimizer.apply)),
            # Keras has no public way to say that gradients are already summed.
            overriding(inner_optimizer(model), _all_reduce_sum_gradients=lambda pairs: pairs),
        ):
            logs = self.strategy.run(partial(self._run_replica, training))
        return {**self.strategy.experimental_local_results(logs)[0], **model.get_metrics_result()}

    def _weigh(self, terms: Tensor) -> Tensor:
        """From each row's number of terms in a mean, n times each replica's share of them."""
        held = tf.math.unsorted_segment_sum(terms, tf.range(self.rows) % self.count, self.count)
        total = tf.reduce_sum(held)
        return self.count * tf.where(total > 0, held / total, tf.one_hot(0, self.count))

    def _run_replica(self, training: bool) -> dict[str, Tensor]:
        if workers.has_peers(self.strategy):
            self._check_same_batch()
        # A replica that the batch does not reach repeats a row, which then counts for nothing.
        mine = tf.range(tf.minimum(_replica(), self.rows - 1), self.rows, self.count)
        share = tf.nest.map_structure(lambda x: x if x is None else tf.gather(x, mine), self.batch)
        with self._weighted_metrics(tf.size(mine)):
            if not training:
                return self.model.test_step(share)
            self._move_seeds(_replica())  # Each has its own dropout, though the seeds are mirrored.
            logs = self.model.train_step(share)
            self._move_seeds(-_replica())
            return logs

    def _compute_loss(self, compute_loss: Callable, *args: Any, **kwargs: Any) -> Tensor:
        """`_apply` weighs the whole loss, so this makes up the difference for the layers' part."""
        loss = compute_loss(*args, **kwargs)
        ratio = tf.math.divide_no_nan(self.layer_weights, self.loss_weights)[_replica()]
        for term in self.model.losses:
            total = tf.cast(tf.reduce_sum(term), loss.dtype)
            loss += tf.cast((ratio - 1) / self.count, loss.dtype) * total
        return loss

    def _apply(self, apply: Callable, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        """Sum the gradients before the optimizer clips them or looks for overflow."""
        weight = self.loss_weights[_replica()]
        present = [tf.scalar_mul(tf.cast(weight, g.dtype), g) for g in gradients if g is not None]
        summed = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
        return apply([None if g is None else next(summed) for g in gradients], *args, **kwargs)

    @contextmanager
    def _weighted_metrics(self, own_rows: Tensor) -> Iterator[None]:
        """Rescale what the step adds to this replica's metrics, so that their sums are right."""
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

    def _move_seeds(self, offset: Tensor) -> None:
        for state in seed_states(self.model):
            state.assign(state.value + tf.cast(tf.stack([offset, 0]), state.dtype))

    def _check_same_batch(self) -> None:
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
    return tf.convert_to_tensor(tf.distribute.get_replica_context().replica_id_in_sync_group)


@contextmanager
def overriding(owner: Any, **attribute: Any) -> Iterator[None]:
    """For a while, give one object another value for one attribute or method."""
    (name,), own = attribute, vars(owner)
    before = {name: own[name]} if name in own else {}
    own.update(attribute)
    try:
        yield
    finally:
        del own[name]
        own.update(before)
