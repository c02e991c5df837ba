"""What a caller may ask of a translator's search."""

from typing import NamedTuple

from keras_attn.layers.core import checks

BEAM_SIZE, LENGTH_PENALTY = 4, 0.6


class SearchOptions(NamedTuple):
    """The options of `Translator.translate`, checked."""

    beam_size: int
    length_penalty: float
    max_length: int | None
    no_repeat_ngram: int | None
    n_best: int | None

    @property
    def arguments(self) -> tuple:
        """Those of `Translator.search`. A subclass's own may know only the first three."""
        if self.n_best:  # Spare hypotheses take the place of those that spell the same text.
            return (*self[:4], 2 * self.n_best - 1)
        return self[:4] if self.no_repeat_ngram else self[:3]


def search_options(
    beam_size: int = BEAM_SIZE,
    length_penalty: float = LENGTH_PENALTY,
    max_length: int | None = None,
    no_repeat_ngram: int | None = None,
    n_best: int | None = None,
) -> SearchOptions:
    """Check the options, and widen the beam to `n_best`."""
    n_best = checks.optional_size("n_best", n_best)
    return SearchOptions(
        max(checks.size("beam_size", beam_size), n_best or 1),
        checks.non_negative("length_penalty", length_penalty),
        checks.optional_size("max_length", max_length),
        checks.optional_size("no_repeat_ngram", no_repeat_ngram),
        n_best,
    )
