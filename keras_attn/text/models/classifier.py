"""What `TextClassifier` and `DocumentClassifier` share: texts in, and answers out."""

from typing import Any, Self

import numpy as np

from keras_attn.data.vectors.vocabulary import VectorSource
from keras_attn.ops.tensors import Tensor
from keras_attn.text.inputs import as_pairs, as_texts
from keras_attn.text.models.classifier_base import Classifier


class WholeTextClassifier(Classifier):
    """A classifier whose only input is the text, or a pair of texts."""

    @classmethod
    def for_corpus(
        cls, texts: Any, labels: Any, *, vectors: VectorSource | None = None, **options: Any
    ) -> Self:
        """A model with the labels of a training corpus, and a lower-casing tokenizer for it.

        Args:
            texts: Strings; or for a `TextClassifier`, `(first, second)` pairs of them.
            labels: One for each text, or a list of any number for each text.
            vectors: Pretrained vectors to build on: a text file from GloVe, word2vec or fastText,
                the name or folder of a Hugging Face model, or a dict from words to vectors.
            options: For the constructor. A `TextClassifier` takes `encoder`, to fine-tune: a name
                or folder as `load_pretrained` takes it, or what that returns.
        """
        texts = as_texts(texts)
        if texts and isinstance(texts[0], tuple):
            if "pairs" not in cls.config_keys:
                raise ValueError(f"A `{cls.__name__}` takes no pairs. Use a `TextClassifier`.")
            texts, options = [text for pair in texts for text in pair], {"pairs": True, **options}
        return cls._for_texts(texts, labels, vectors, **options)

    def call(self, ids: Tensor, training: bool | None = None) -> Tensor:
        return self.from_embedded(ids, self.embed(ids, training), training)

    def dataset(
        self,
        texts: Any,
        labels: Any,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        sample_weight: Any = None,
    ) -> Any:
        """Batches of `(ids, targets)` for `fit` and `evaluate`, grouped by length.

        Args:
            sample_weight: How much each text counts in the loss. It is a batch's third part.
        """
        return self._batches(*self.encode(texts), labels, batch_size, shuffle, sample_weight)

    def probabilities(self, texts: Any) -> np.ndarray:
        """`(texts, labels)` probabilities."""
        return self._probabilities(*self.encode(texts))

    def classify(self, texts: Any) -> list[Any]:
        """The likeliest label of each text, or with `multi_label` the list of its labels."""
        return self.answers(self.probabilities(texts))

    def explain(self, texts: Any) -> Any:
        """Each text's label, words and attention weights, to show, save as a page, or plot."""
        texts = self._rows(texts)
        whole = [" ".join(pair) for pair in texts] if self.pairs else texts
        return self._explain(whole, *self.encode(texts))

    def encode(self, texts: Any) -> tuple[Any, np.ndarray]:
        """Ragged ids for `call`, and what each row costs in tokens."""
        raise NotImplementedError

    def _rows(self, texts: Any) -> list[Any]:
        """Strings, or pairs of them for a model of pairs."""
        if self.pairs:
            return as_pairs(texts)
        rows = as_texts(texts)
        if rows and isinstance(rows[0], tuple):
            raise ValueError(
                "`texts` holds pairs, but this model was made for single texts. Give "
                "`TextClassifier.for_corpus` the pairs too, or its constructor `pairs=True`."
            )
        return rows
