"""Load a pretrained GPT-2 into a stack of TransformerBlocks, continue a text, and show the heads.

The first run downloads distilgpt2 (350 MB) from Hugging Face. PyTorch is not needed.
"""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Up to twice as fast on some processors.

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

import keras
import numpy as np
import safetensors.numpy
from keras import ops

from keras_attn import TransformerBlock, assign_weights, attention_weights, cli, explain_heads

FILES = ["config.json", "model.safetensors", "tokenizer.json"]
# The variants of the architecture that this script builds.
SUPPORTED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
# Our name, and GPT-2's. Its kernels are (inputs, outputs) like ours, so none is transposed.
BLOCK_NAMES = {
    "self_norm/gamma": "ln_1.weight",
    "self_norm/beta": "ln_1.bias",
    "self_attention/qkv_kernel": "attn.c_attn.weight",
    "self_attention/qkv_bias": "attn.c_attn.bias",
    "self_attention/output_kernel": "attn.c_proj.weight",
    "self_attention/output_bias": "attn.c_proj.bias",
    "feed_forward_norm/gamma": "ln_2.weight",
    "feed_forward_norm/beta": "ln_2.bias",
    "feed_forward/hidden_kernel": "mlp.c_fc.weight",
    "feed_forward/hidden_bias": "mlp.c_fc.bias",
    "feed_forward/output_kernel": "mlp.c_proj.weight",
    "feed_forward/output_bias": "mlp.c_proj.bias",
}
OTHER_NAMES = {
    "tokens/embeddings": "wte.weight",
    "positions/embeddings": "wpe.weight",
    "norm/gamma": "ln_f.weight",
    "norm/beta": "ln_f.bias",
}


class GPT2(keras.Model):
    """Unpadded ids `(batch, steps)` to the logits of each next token."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, epsilon = config["n_embd"], config["layer_norm_epsilon"]
        self.end, self.max_length = config["eos_token_id"], config["n_positions"]
        self.tokens = keras.layers.Embedding(config["vocab_size"], width, "zeros", name="tokens")
        self.positions = keras.layers.Embedding(self.max_length, width, "zeros", name="positions")
        self.blocks = [
            TransformerBlock(
                config["n_head"],
                config.get("n_inner") or 4 * width,
                activation="gelu_tanh",
                norm_first=True,
                causal=True,
                epsilon=epsilon,
                name=f"block_{number}",
            )
            for number in range(config["n_layer"])
        ]
        self.norm = keras.layers.LayerNormalization(epsilon=epsilon, name="norm")

    def build(self, ids_shape: tuple[int | None, ...]) -> None:
        for layer in self.layers:
            layer.build((*ids_shape, self.tokens.output_dim))

    def call(self, ids: Any) -> Any:
        x = self.embed(ids, start=0)
        for block in self.blocks:
            x = block(x)
        return self.logits(x)

    def embed(self, ids: Any, start: int) -> Any:
        return self.tokens(ids) + self.positions(start + ops.arange(ops.shape(ids)[1]))

    def logits(self, x: Any) -> Any:
        return ops.einsum("btd,vd->btv", self.norm(x), self.tokens.embeddings)

    def generate(self, prompt: list[int], count: int, temperature: float = 0) -> Iterator[int]:
        """The prompt goes through the blocks once; after it, each step reads only one token."""
        caches = [block.init_cache(1, len(prompt) + count) for block in self.blocks]
        ids, index = prompt, 0
        for _ in range(count):
            x = self.embed(np.array([ids]), start=index)
            for number, block in enumerate(self.blocks):
                x, caches[number] = block.step(x, caches[number], index)
            logits = ops.convert_to_numpy(self.logits(x[:, -1:]))[0, 0]
            # The largest logit under Gumbel noise is a draw from the softmax.
            token = int(np.argmax(logits + temperature * np.random.gumbel(size=len(logits))))
            if token == self.end:
                return
            yield token
            ids, index = [token], index + len(ids)


def load(name: str) -> tuple[GPT2, Any]:
    """`name` is a folder that holds FILES, or a model on Hugging Face."""
    folder = cli.model_folder(name, FILES)
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise ValueError(f"it has no {' and no '.join(missing)}")
    config = json.loads((folder / "config.json").read_text("utf-8"))
    for key, wanted in SUPPORTED.items():
        if config.get(key, wanted) != wanted:
            raise ValueError(f"its {key} is {config[key]!r}, and this script needs {wanted!r}")

    model = GPT2(config)
    model.build((None, None))
    stored = safetensors.numpy.load_file(folder / "model.safetensors")
    stored = {key.removeprefix("transformer."): array for key, array in stored.items()}
    names = OTHER_NAMES | {
        f"block_{number}/{ours}": f"h.{number}.{theirs}"
        for number in range(len(model.blocks))
        for ours, theirs in BLOCK_NAMES.items()
    }
    assign_weights(model, {ours: stored[theirs] for ours, theirs in names.items()})
    return model, cli.read_tokenizer(folder / "tokenizer.json")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a GPT-2 on Hugging Face, or its folder")
    add("--prompt", default="The best way to learn a language is", help="the text to continue")
    add("--tokens", type=int, default=20, metavar="N", help="the most tokens to add")
    add("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    add("--seed", type=int, default=0, metavar="N", help="for a temperature above 0")
    add("--out", type=Path, default=Path("runs", "pretrained"), metavar="DIR", help="for the page")
    args = parser.parse_args()
    if min(args.tokens, args.temperature, args.seed) < 0:
        parser.error("--tokens, --temperature and --seed must be at least 0")
    outputs = cli.Outputs(parser, args, "attention.html")
    cli.show_device("Running")
    try:
        model, tokenizer = load(args.model)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        cli.fail(parser, f"cannot run {args.model}: {error}")
    ids = tokenizer.encode(args.prompt).ids or [model.end]  # GPT-2's end token also starts a text.
    if len(ids) + args.tokens > model.max_length:
        parser.error(
            f"the model has {model.max_length} positions, and the prompt takes {len(ids)}. "
            "Shorten --prompt, or lower --tokens"
        )

    keras.utils.set_random_seed(args.seed)
    ids += list(model.generate(ids, args.tokens, args.temperature))
    text = tokenizer.decode(ids).rstrip()

    # Steps keep no weights, so the finished text goes through one full pass.
    weights = attention_weights(model, np.array([ids]))
    tokens = [tokenizer.decode([number], skip_special_tokens=False) for number in ids]
    page = args.out / "attention.html"
    with outputs.writing():
        explain_heads([tokens], weights, titles=[text]).save_html(page)
    print(f"Every layer and head is in {page}\n\n{text}")


if __name__ == "__main__":
    main()
