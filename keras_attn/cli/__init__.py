"""What the scripts in `examples/` are made of, for scripts of your own too."""

from keras_attn.cli.answers import answer_rows, load_text_model, read_inputs
from keras_attn.cli.devices import show_device
from keras_attn.cli.flags import fail, load_series, plain_messages, read_corpus
from keras_attn.cli.forecasting import (
    Windows,
    cut_windows,
    errors,
    find_season,
    forecast_rows,
    linear_model,
    repeat_season,
)
from keras_attn.cli.outputs import Outputs, Run
from keras_attn.cli.report import (
    accuracy,
    bleu,
    chrf,
    samples,
    show_accuracy,
    show_classes,
    show_samples,
    write_plot,
    write_predictions,
)
from keras_attn.data.hugging_face import model_folder, read_tokenizer
from keras_attn.data.splits import Corpus, Split
from keras_attn_command import script_parser

__all__ = [
    "Corpus",
    "Outputs",
    "Run",
    "Split",
    "Windows",
    "accuracy",
    "answer_rows",
    "bleu",
    "chrf",
    "cut_windows",
    "errors",
    "fail",
    "find_season",
    "forecast_rows",
    "linear_model",
    "load_series",
    "load_text_model",
    "model_folder",
    "plain_messages",
    "read_corpus",
    "read_inputs",
    "read_tokenizer",
    "repeat_season",
    "samples",
    "script_parser",
    "show_accuracy",
    "show_classes",
    "show_device",
    "show_samples",
    "write_plot",
    "write_predictions",
]
