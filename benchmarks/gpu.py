"""Check the layers on this machine's GPU, then time them beside Keras's in half precision.

It prints a report to paste into an issue, and starts no new work after about eight minutes. It
needs only Keras, NumPy and a backend: the first that sees a GPU, unless KERAS_BACKEND names one.

With --no-card it needs no GPU, but `pip install "jax[cuda12]==0.10.2"`. It compiles each layer's
training step for a T4 and an H100, from JAX and from TensorFlow if that is installed, and prints
the scratch memory beside Keras's. Nothing is run.

Run: python benchmarks/gpu.py [--no-card [WORD ...]]
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parents[1]))  # The library need not be installed.

SEES_A_GPU = {
    "jax": "import jax; assert jax.default_backend() == 'gpu'",
    "tensorflow": "import tensorflow as tf; assert tf.config.list_physical_devices('GPU')",
    "torch": "import torch; assert torch.cuda.is_available()",
}
FIRST_RULES = ("padding", "mixed_precision", "gradients")
SMALL = (2, 8, 16)
SECONDS_OF_RULES, SECONDS_IN_ALL = 240, 480


def choose_backend() -> str:
    installed = [name for name in SEES_A_GPU if importlib.util.find_spec(name)]
    if not installed:
        sys.exit("No backend is installed. Install tensorflow[and-cuda], jax[cuda12] or torch.")
    for name in installed:  # Each in a process of its own, since it may claim the card.
        probe = subprocess.run([sys.executable, "-c", SEES_A_GPU[name]], capture_output=True)
        if probe.returncode == 0:
            return name
    return installed[0]


def attempt(what: str, work: Callable, faults: list[str]) -> object:
    """One fault, such as running out of memory, must not cost the rest of the report."""
    try:
        return work()
    except Exception as error:
        faults.append(f"{what}: {type(error).__name__}: {str(error).strip()[:600]}")
        return None


def check_rules(small: bool, end: float, faults: list[str]) -> None:
    from workloads.portable import LAYERS, keeps

    from keras_attn.testing import RULES

    later = [] if small else [rule for rule in RULES if rule not in FIRST_RULES]
    rules = [*FIRST_RULES[: 1 if small else None], *later]
    pairs, kept, tried = [(layer, rule) for rule in rules for layer in LAYERS], 0, 0
    for layer, rule in pairs:
        if time.monotonic() > end:
            break
        tried += 1
        kept += bool(attempt(f"{layer}, {rule}", partial(keeps, layer, rule), faults))
    print(
        f"Rules, over {len(LAYERS)} layers: {kept} kept, {len(faults)} broken, "
        f"{tried - kept - len(faults)} do not apply, {len(pairs) - tried} left out for time.\n"
    )


def time_layers(small: bool, end: float, faults: list[str]) -> None:
    from workloads.portable import WORKS, compare

    print("| work | B, T, D | padding | Keras | ours | speed-up |\n|---|---|---|---|---|---|")
    for number, (name, (_, shape)) in enumerate(WORKS.items()):
        for padded in (number > 0,) if small else (False, True):
            size, cells = SMALL if small else shape, ["left out for time", "", ""]
            if time.monotonic() < end:
                race = partial(compare, name, size, padded, 0 if small else 2)
                times, cells = attempt(name, race, faults), ["failed", "", ""]
                if isinstance(times, list):
                    cells = [f"{1e3 * x.median:.2f} ms" for x in times]
                    cells.append(f"{times[0].median / times[1].median:.2f}×")
            row = [name, str(size)[1:-1], "yes" if padded else "no", *cells]
            print(f"| {' | '.join(row)} |", flush=True)


def compile_layers(words: list[str], faults: list[str]) -> None:
    from workloads.cards import CARDS, scratch_bytes
    from workloads.every_layer import ROWS

    rows = [name for name in ROWS if not words or any(word in name for word in words)]
    if not rows:
        sys.exit("\n".join([f"No row has any of {words} in its name. The rows are:", *ROWS]))
    print("| scratch MiB |", " | ".join(f"{card}: ours | Keras | ratio" for card in CARDS), "|")
    print("|---" * (1 + 3 * len(CARDS)) + "|")
    for name in rows:
        work, cells = ROWS[name](), [name]
        ways = {"ours": work.ours, "Keras": work.keras() if work.keras else None}
        for card in CARDS:
            found: dict[str, float] = {}
            for side, way in ways.items():
                size = way and partial(scratch_bytes, way, work.shapes, CARDS[card])
                result = size and attempt(f"{name}, {side}, {card}", size, faults)
                if isinstance(result, int):
                    found[side] = result / 2**20
                cells.append(f"{found[side]:,.0f}" if side in found else "failed" if way else "")
            cells.append(f"{found['ours'] / found['Keras']:.2f}×" if len(found) == 2 else "")
        print(f"| {' | '.join(cells)} |", flush=True)


def prepare_without_a_card() -> None:
    """Set JAX's compiler up. Unless KERAS_BACKEND names a backend, run again for each, and exit."""
    if not importlib.util.find_spec("jax_cuda12_plugin"):
        sys.exit('--no-card needs the compiler of `pip install "jax[cuda12]==0.10.2"`.')
    os.environ["JAX_PLATFORMS"], os.environ["CUDA_VISIBLE_DEVICES"] = "cpu", "-1"
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"  # Tuning would run kernels.
    if os.environ.get("KERAS_BACKEND") not in ("tensorflow", "jax"):
        statuses = [
            subprocess.call([sys.executable, *sys.argv], env={**os.environ, "KERAS_BACKEND": name})
            for name in filter(importlib.util.find_spec, ("tensorflow", "jax"))
        ]
        sys.exit(any(statuses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes and one rule, for a CPU")
    parser.add_argument("--float32", action="store_true", help="time in full precision")
    parser.add_argument(
        "--no-card", nargs="*", metavar="WORD", help="only compile: the rows with a WORD, or all"
    )
    args, start = parser.parse_args(), time.monotonic()
    if no_card := args.no_card is not None:
        prepare_without_a_card()
    os.environ["KERAS_BACKEND"] = name = os.environ.get("KERAS_BACKEND") or choose_backend()
    import keras

    import keras_attn
    from keras_attn.cli.devices import gpu_name

    # Cards before Ampere lack bfloat16, and JAX on a CPU lacks float16.
    half = "mixed_float16" if no_card or gpu_name() else "mixed_bfloat16"
    policy = "float32" if args.float32 else half
    versions = f"Keras {keras.__version__}, {name} {importlib.import_module(name).__version__}"
    print(
        f"\nkeras_attn {keras_attn.__version__}, {versions}, {gpu_name() or 'no GPU'}, {policy}\n"
    )
    faults: list[str] = []
    if not no_card:
        check_rules(args.small, start + SECONDS_OF_RULES, faults)
    keras.config.set_dtype_policy(policy)
    if no_card:
        compile_layers(args.no_card, faults)
    else:
        time_layers(args.small, start + SECONDS_IN_ALL, faults)
    if faults:
        sys.exit("\n\n".join(["\nThese failed:", *faults]))


if __name__ == "__main__":
    main()
