"""Running the steps of `worker_script.py` in a new process, and the files that they use."""

import csv
import json
import subprocess
import sys
from pathlib import Path

WORKER_SCRIPT = Path(__file__).with_name("worker_script.py")


def steps(*calls):
    return [json.dumps([str(part) for part in call]) for call in calls]


def run_steps(folder, *calls):
    """What the process logged."""
    command = [sys.executable, WORKER_SCRIPT, *steps(*calls)]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr


def table(path, rows, separator=","):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return path


def lines(path):
    return path.read_text("utf-8").split("\n")[:-1]
