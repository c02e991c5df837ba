"""Train each architecture briefly on a built-in corpus, and fail if one scores under its floor.

The tests train for only a few steps, so this is what shows that the models still learn. It needs
no network. Run: python benchmarks/floors.py [NAME ...]
"""

import argparse
import subprocess
import sys
import tempfile

from quality import EXAMPLES, SCORE_LINE

DIGITS = {"accuracy": 0.7, "weight on the digit being read": 0.5}

# Each run's command, and the least that it may score.
NAMES = {
    "lstm": ("classify.py --epochs 1", {"accuracy": 0.7}),
    "structured": ("classify.py --epochs 1 --model structured", {"accuracy": 0.7}),
    "multidim": ("classify.py --epochs 1 --model multidim", {"accuracy": 0.7}),
    "encoder": ("classify.py --epochs 2 --model transformer", {"accuracy": 0.7}),
    "hierarchical": ("classify.py --epochs 4 --model hierarchical", {"accuracy": 0.7}),
    # Its sentences speak of two things, so a model must tell them apart to get this far.
    "aspect": ("aspect.py --epochs 3", {"accuracy": 0.9}),
    "transformer": ("translate.py --epochs 4", {"exactly right": 0.95}),
    "bahdanau": ("translate.py --epochs 4 --model bahdanau", {"exactly right": 0.95}),
    "luong": ("translate.py --epochs 4 --model luong", {"exactly right": 0.95}),
    "local": ("translate.py --epochs 4 --model local", {"exactly right": 0.95}),
    "digits": ("caption.py --epochs 2", DIGITS),
}


def scores(command: str) -> dict[str, str]:
    """Run an example in a new process, and return its scores as it printed them."""
    script, *flags = command.split()
    with tempfile.TemporaryDirectory() as out:
        arguments = [sys.executable, str(EXAMPLES / script), *flags, "--out", out]
        run = subprocess.run(arguments, capture_output=True, encoding="utf-8", errors="replace")
    if run.returncode:
        sys.exit(f"{command} failed:\n{run.stderr}")
    return dict(SCORE_LINE.findall(run.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(NAMES)}")
    names = parser.parse_args().names or list(NAMES)
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no run named {unknown[0]}. Choose from {', '.join(NAMES)}")

    missed = []
    print("| run | score | found | floor |\n|---|---|---|---|")
    for name in names:
        command, floors = NAMES[name]
        found = scores(command)
        for kind, floor in floors.items():
            print(f"| {name} | {kind} | {found[kind]} | {floor} |", flush=True)
            if float(found[kind]) < floor:
                missed.append(f"{name} ({kind})")
    if missed:
        sys.exit(f"Under the floor: {', '.join(missed)}")


if __name__ == "__main__":
    main()
