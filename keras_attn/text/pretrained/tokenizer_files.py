"""Reading a checkpoint's description of its tokenizer."""

from pathlib import Path
from typing import Any

from keras_attn.data.hugging_face import damaged, read_json
from keras_attn.text.pretrained_tokenizer import PretrainedTokenizer
from keras_attn.text.unigram import UnigramTokenizer
from keras_attn.text.wordpiece import WordPieceTokenizer

FILES = ["tokenizer.json", "vocab.txt", "added_tokens.json"]
FILES += ["special_tokens_map.json", "tokenizer_config.json"]
_BERT_MARKERS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_BERT_CLASSES = ("BertTokenizer", "DistilBertTokenizer")
_WITHOUT_SETTINGS = ("PreTrainedTokenizer", "TokenizersBackend")  # They obey `tokenizer.json`.


def read_settings(folder: Path) -> dict[str, Any]:
    """What `transformers` gives the tokenizer's constructor."""
    return read_json(folder / FILES[3], {}) | read_json(folder / FILES[4], {})


def read_pretrained_tokenizer(folder: Path) -> PretrainedTokenizer:
    path = next((folder / name for name in FILES[:2] if (folder / name).is_file()), None)
    if not path:
        cure = "Write it with `save_pretrained` of the model's tokenizer in `transformers`."
        raise FileNotFoundError(f"{folder}: there is no {FILES[0]}. {cure}")
    settings = read_settings(folder)
    try:
        kind = (settings.get("tokenizer_class") or _BERT_CLASSES[0]).removesuffix("Fast")
        described = read_json(path) if path.suffix == ".json" else _description(path, kind)
        return _from_description(path, described, {} if kind in _WITHOUT_SETTINGS else settings)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise damaged(path, error) from None


def _description(path: Path, kind: str) -> dict[str, Any]:
    """What `tokenizer.json` would say of a `vocab.txt`."""
    if kind not in _BERT_CLASSES:
        raise _refusal(path, f"the class {kind}")
    pieces = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    numbers = {piece: number for number, piece in enumerate(pieces)}
    if missing := [marker for marker in _BERT_MARKERS[:4] if marker not in numbers]:
        raise _refusal(path, f"no {missing[0]}")
    # A few capitals stray into uncased vocabularies. A cased one has them in many words.
    words = [piece for piece in pieces if piece.isalpha() and piece.lower() != piece.upper()]
    is_cased = sum(not word.islower() for word in words) > len(words) / 50
    markers = [marker for marker in _BERT_MARKERS if marker in numbers]
    return {
        "model": {"vocab": numbers},
        "added_tokens": [{"content": x, "id": numbers[x], "special": True} for x in markers],
        "normalizer": {"type": "BertNormalizer", "lowercase": not is_cased},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]"], "sep": ["[SEP]"]},
    }


def _from_description(path: Path, described: dict, settings: dict) -> PretrainedTokenizer:
    model = described["model"]
    # Early files give no type.
    untyped = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    kind = model.get("type", untyped)
    if kind not in ("WordPiece", "Unigram") or model.get("byte_fallback"):
        raise _refusal(path, f"the model {kind}{' with bytes' * bool(model.get('byte_fallback'))}")
    pieces = model.get("vocab", {})
    numbers = pieces if kind == "WordPiece" else {x: n for n, (x, _) in enumerate(pieces)}
    added = _added_tokens(path, described, settings, numbers)
    words = [x for x, token in added.items() if token.get("normalized", not token["special"])]
    unusable = [x for x, token in added.items() if token.get("single_word")]
    if kind == "Unigram":
        words, unusable = [], [x for x, token in added.items() if not token["special"]]
    if unusable:
        raise _refusal(path, f"added words, such as {unusable[0]!r}")
    steps = [*_steps(described["normalizer"]), *_steps(described["pre_tokenizer"])]
    shared = _frame(path, described["post_processor"] or {})
    by_id = {n: x for x, n in (numbers | {x: token["id"] for x, token in added.items()}).items()}
    # A piece that a vocabulary lists twice leaves a gap, which no text can reach.
    shared["vocabulary"] = [by_id.get(n, f"[gap {n}]") for n in range(max(by_id) + 1)]
    shared["markers"] = [x for x in added if x not in words or added[x]["special"]]
    shared["padding"] = next((name for name in ("[PAD]", "<pad>") if name in added), None)
    if not shared["padding"]:
        raise _refusal(path, "neither [PAD] nor <pad>")
    if kind == "Unigram":
        return _unigram(path, model, steps, shared)
    if (kinds := [step["type"] for step in steps]) != ["BertNormalizer", "BertPreTokenizer"]:
        raise _refusal(path, f"WordPiece after the steps {kinds}")
    rules = steps[0]
    lowercase = settings.get("do_lower_case", rules.get("lowercase", True))
    accents = settings.get("strip_accents", rules.get("strip_accents"))
    chinese = settings.get("tokenize_chinese_chars", rules.get("handle_chinese_chars", True))
    return WordPieceTokenizer(
        **shared,
        unknown=model.get("unk_token", "[UNK]"),
        lowercase=lowercase,
        strip_accents=lowercase if accents is None else accents,
        clean=rules.get("clean_text", True),
        split_chinese=chinese,
        prefix=model.get("continuing_subword_prefix", "##"),
        longest_word=model.get("max_input_chars_per_word", 100),
        added_words=words,
    )


def _added_tokens(path: Path, described: dict, settings: dict, numbers: dict) -> dict[str, dict]:
    """What is found in a text before the rest is split, from each file that may name it."""
    lists = [settings.get(f"{key}_special_tokens") or [] for key in ("additional", "extra")]
    named = [x for part in lists for x in (part.values() if isinstance(part, dict) else part)]
    special = {x if isinstance(x, str) else x["content"] for x in named}
    ids = {x: numbers[x] for x in special if x in numbers} | read_json(path.with_name(FILES[2]), {})
    added = {x: {"id": number, "special": x in special} for x, number in ids.items()}
    decoder = settings.get("added_tokens_decoder", {}).items()
    listed = [*described["added_tokens"], *({**token, "id": int(n)} for n, token in decoder)]
    added |= {token["content"]: token for token in listed}
    return dict(sorted(added.items(), key=lambda item: item[1]["id"]))


def _unigram(path: Path, model: dict, steps: list[dict], shared: dict) -> UnigramTokenizer:
    kinds = [step["type"] for step in steps if not _tidies_spaces(step)]
    if kinds not in (["Precompiled", "Metaspace"], ["Metaspace"]):
        raise _refusal(path, f"Unigram after the steps {kinds}")
    last = steps[-1]
    marks_start = last.get("add_prefix_space", True) and last.get("prepend_scheme") != "never"
    if last.get("replacement") != "▁" or not marks_start:
        raise _refusal(path, "a Metaspace that does not put ▁ before every word")
    scores, vocabulary = dict(model["vocab"]), shared["vocabulary"]
    shared["scores"] = [scores.get(piece, 0.0) for piece in vocabulary]
    shared["character_map"] = "".join(step.get("precompiled_charsmap") or "" for step in steps)
    return UnigramTokenizer(**shared, unknown=vocabulary[model["unk_id"]])


def _tidies_spaces(step: dict[str, Any]) -> bool:
    """Whether a step does only what SentencePiece does to spaces anyway."""
    squeezes = step.get("pattern") == {"Regex": " {2,}"} and step.get("content") in (" ", "▁")
    return squeezes or step["type"] in ("WhitespaceSplit", "Strip")


def _steps(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None or step["type"] != "Sequence":
        return [step] if step else []
    parts = step["normalizers" if "normalizers" in step else "pretokenizers"]
    return [x for part in parts for x in _steps(part)]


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


def _refusal(path: Path, what: str) -> ValueError:
    return ValueError(
        f"{path}: this tokenizer has {what}, which cannot run in the graph. Take a model with "
        "BERT's WordPiece tokenizer or XLM-RoBERTa's SentencePiece one."
    )
