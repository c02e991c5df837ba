"""What each family of Hugging Face encoders calls our options and our weights."""

from typing import NamedTuple


class Family(NamedTuple):
    """The names in one `model_type`'s config and checkpoint.

    Attributes:
        prefix: What stands before every weight's name when the checkpoint also has a head.
        options: For each argument of `PretrainedEncoder`, its key in `config.json`.
        block: The name of block n, with `{}` for n.
        parts: For each part of a block, its modules. Several are joined side by side.
        head: The two modules of its classification head, and the activation between them.
        skips_positions: Positions count from just after the padding's id.
    """

    prefix: str
    options: dict[str, str]
    block: str
    parts: dict[str, str]
    head: tuple[str, str, str]
    skips_positions: bool = False


_BERT = Family(
    prefix="bert.",
    options={
        "vocab_size": "vocab_size",
        "width": "hidden_size",
        "num_layers": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "ff_dim": "intermediate_size",
        "max_length": "max_position_embeddings",
        "num_types": "type_vocab_size",
        "activation": "hidden_act",
        "epsilon": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    block="encoder.layer.{}.",
    parts={
        "self_attention/qkv": "attention.self.query attention.self.key attention.self.value",
        "self_attention/output": "attention.output.dense",
        "self_norm": "attention.output.LayerNorm",
        "feed_forward/hidden": "intermediate.dense",
        "feed_forward/output": "output.dense",
        "feed_forward_norm": "output.LayerNorm",
    },
    head=("pooler.dense", "tanh", "classifier"),
)
_DISTILBERT = Family(
    prefix="distilbert.",
    options={
        "vocab_size": "vocab_size",
        "width": "dim",
        "num_layers": "n_layers",
        "num_heads": "n_heads",
        "ff_dim": "hidden_dim",
        "max_length": "max_position_embeddings",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
    },
    block="transformer.layer.{}.",
    parts={
        "self_attention/qkv": "attention.q_lin attention.k_lin attention.v_lin",
        "self_attention/output": "attention.out_lin",
        "self_norm": "sa_layer_norm",
        "feed_forward/hidden": "ffn.lin1",
        "feed_forward/output": "ffn.lin2",
        "feed_forward_norm": "output_layer_norm",
    },
    head=("pre_classifier", "relu", "classifier"),
)

FAMILIES = {
    "bert": _BERT,
    "distilbert": _DISTILBERT,
    "xlm-roberta": _BERT._replace(
        prefix="roberta.",
        head=("classifier.dense", "tanh", "classifier.out_proj"),
        skips_positions=True,
    ),
}
# These are the same in every family.
TABLES = {
    "embedding/embeddings": "embeddings.word_embeddings.weight",
    "positions/table": "embeddings.position_embeddings.weight",
    "types/embeddings": "embeddings.token_type_embeddings.weight",
}
FIRST_NORM = "embeddings.LayerNorm"
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# Keys of a config that change what a model computes, each with the one value that we follow.
REQUIRED = {"position_embedding_type": "absolute", "is_decoder": False}
