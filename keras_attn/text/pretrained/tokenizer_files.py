"""Reading a checkpoint's description of its tokenizer."""

from pathlib import Path
from typing import Any

from keras_attn.data.hugging_face import damaged, read_json
from keras_attn.text.pretrained_tokenizer import PretrainedTokenizer
from keras_attn.text.unigram import UnigramTokenizer
from keras_attn.text.wordpiece import WordPieceTokenizer

FILES = ["tokenizer.json", "tokenizer_config.json", "vocab.txt"]
_BERT_MARKERS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_BERT_CLASSES = ("BertTokenizer", "DistilBertTokenizer")


def read_pretrained_tokenizer(folder: Path) -> PretrainedTokenizer:
    """The tokenizer in `tokenizer.json`, or else in the `vocab.txt` of an older BERT."""
    path, settings, vocabulary = (folder / name for name in FILES)
    if not path.is_file():
        if vocabulary.is_file():
            return _from_vocabulary(vocabulary, read_json(settings) if settings.is_file() else {})
        raise FileNotFoundError(
            f"{folder}: there is no {path.name}. Write it with `save_pretrained` of the model's "
            "tokenizer in `transformers`."
        )
    try:
        return _from_description(path, read_json(path))
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise damaged(path, error) from None


def _from_description(path: Path, described: dict[str, Any]) -> PretrainedTokenizer:
    model = described["model"]
    # Early files give no type.
    untyped = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    kind = model.get("type", untyped)
    if kind not in ("WordPiece", "Unigram") or model.get("byte_fallback"):
        raise _refusal(path, f"the model {kind}{' with bytes' * bool(model.get('byte_fallback'))}")
    if added := [token["content"] for token in described["added_tokens"] if not token["special"]]:
        raise _refusal(path, f"added words, such as {added[0]!r}")
    markers = {token["content"]: token["id"] for token in described["added_tokens"]}
    steps = [*_steps(described["normalizer"]), *_steps(described["pre_tokenizer"])]
    shared = {"markers": list(markers), **_frame(path, described["post_processor"] or {})}
    shared["padding"] = next((name for name in ("[PAD]", "<pad>") if name in markers), None)
    if not shared["padding"]:
        raise _refusal(path, "neither [PAD] nor <pad>")
    return (_wordpiece if kind == "WordPiece" else _unigram)(path, model, steps, markers, shared)


def _wordpiece(
    path: Path, model: dict, steps: list[dict], markers: dict[str, int], shared: dict
) -> WordPieceTokenizer:
    if (kinds := [step["type"] for step in steps]) != ["BertNormalizer", "BertPreTokenizer"]:
        raise _refusal(path, f"WordPiece after the steps {kinds}")
    rules = steps[0]
    accents = rules["strip_accents"]
    return WordPieceTokenizer(
        **shared,
        vocabulary=_in_order({**model["vocab"], **markers}),
        unknown=model["unk_token"],
        lowercase=rules["lowercase"],
        strip_accents=rules["lowercase"] if accents is None else accents,
        clean=rules["clean_text"],
        split_chinese=rules["handle_chinese_chars"],
        prefix=model["continuing_subword_prefix"],
        longest_word=model["max_input_chars_per_word"],
    )


def _unigram(
    path: Path, model: dict, steps: list[dict], markers: dict[str, int], shared: dict
) -> UnigramTokenizer:
    kinds = [step["type"] for step in steps if not _tidies_spaces(step)]
    if kinds not in (["Precompiled", "Metaspace"], ["Metaspace"]):
        raise _refusal(path, f"Unigram after the steps {kinds}")
    last = steps[-1]
    marks_start = last.get("add_prefix_space", True) and last.get("prepend_scheme") != "never"
    if last.get("replacement") != "▁" or not marks_start:
        raise _refusal(path, "a Metaspace that does not put ▁ before every word")
    scores = dict(model["vocab"])
    vocabulary = _in_order({**{piece: n for n, (piece, _) in enumerate(model["vocab"])}, **markers})
    return UnigramTokenizer(
        **shared,
        vocabulary=vocabulary,
        scores=[scores.get(piece, 0.0) for piece in vocabulary],
        unknown=vocabulary[model["unk_id"]],
        character_map="".join(step.get("precompiled_charsmap") or "" for step in steps),
    )


def _tidies_spaces(step: dict[str, Any]) -> bool:
    """Whether a step does only what SentencePiece does to spaces anyway."""
    squeezes = step.get("pattern") == {"Regex": " {2,}"} and step.get("content") in (" ", "▁")
    return squeezes or step["type"] in ("WhitespaceSplit", "Strip")


def _steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    parts = step["normalizers" if "normalizers" in step else "pretokenizers"]
    return [x for part in parts for x in _steps(part)]


def _in_order(numbers: dict[str, int]) -> list[str]:
    """A piece that a vocabulary lists twice leaves a gap, which no text can reach."""
    pieces = {number: piece for piece, number in numbers.items()}
    return [pieces.get(number, f"[gap {number}]") for number in range(max(pieces) + 1)]


def _frame(path: Path, processor: dict[str, Any]) -> dict[str, Any]:
    """The markers around a pair. Those around one text are the same, less the middle ones."""
    kind = processor.get("type")
    if kind in ("BertProcessing", "RobertaProcessing"):
        start, end, is_bert = processor["cls"][0], processor["sep"][0], kind == "BertProcessing"
        between = [end] if is_bert else [end, end]
        return {"opening": [start], "between": between, "closing": [end], "second_type": +is_bert}
    if kind != "TemplateProcessing":
        raise _refusal(path, f"the post-processor {kind}")
    single, pair = (
        [next(iter(item.values())) for item in processor[key]] for key in ("single", "pair")
    )
    names = [item["id"] for item in pair]
    is_plain = len(names) > 4 and names[1] == "A" and names[-2] == "B"
    if not is_plain or [item["id"] for item in single] != [*names[:2], names[-1]]:
        raise _refusal(path, f"the template {' '.join(names)}")
    markers = {"opening": names[:1], "between": names[2:-2], "closing": names[-1:]}
    return {**markers, "second_type": pair[-2]["type_id"]}


def _from_vocabulary(path: Path, settings: dict[str, Any]) -> WordPieceTokenizer:
    kind = (settings.get("tokenizer_class") or _BERT_CLASSES[0]).removesuffix("Fast")
    if kind not in _BERT_CLASSES:
        raise _refusal(path, f"the class {kind}")
    vocabulary = path.read_text("utf-8").removesuffix("\n").split("\n")
    if missing := [marker for marker in _BERT_MARKERS[:4] if marker not in vocabulary]:
        raise _refusal(path, f"no {missing[0]}")
    lowercase, accents = settings.get("do_lower_case", True), settings.get("strip_accents")
    return WordPieceTokenizer(
        vocabulary=vocabulary,
        markers=[marker for marker in _BERT_MARKERS if marker in vocabulary],
        padding="[PAD]",
        unknown="[UNK]",
        opening=["[CLS]"],
        between=["[SEP]"],
        closing=["[SEP]"],
        second_type=1,
        lowercase=lowercase,
        strip_accents=lowercase if accents is None else accents,
        split_chinese=settings.get("tokenize_chinese_chars", True),
    )


def _refusal(path: Path, what: str) -> ValueError:
    return ValueError(
        f"{path}: this tokenizer has {what}, which cannot run in the graph. Take a model with "
        "BERT's WordPiece tokenizer or XLM-RoBERTa's SentencePiece one."
    )
