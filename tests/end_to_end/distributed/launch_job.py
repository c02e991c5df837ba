"""Run inside a network namespace: `launch_job.py FOLDER WORKERS SCRIPT [ARGUMENT ...]`.

Starts the script as each worker of a job on loopback, in FOLDER/<index>, and prints their exit
codes. The workers share no folder, as on separate machines.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SET_INTERFACE_FLAGS, UP = 0x8914, 0x1
PATIENCE = 600

folder, count, *command = sys.argv[1:]
with socket.socket() as handle:
    fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))

addresses = [f"localhost:{2222 + index}" for index in range(int(count))]
plain = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
processes = []
try:
    for index in range(int(count)):
        home = Path(folder, str(index))
        home.mkdir(exist_ok=True)
        config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        with Path(folder, f"{index}.log").open("wb") as log:
            options = {"cwd": home, "stdout": log, "stderr": log}
            variables = {**plain, "TF_CONFIG": json.dumps(config)}
            processes.append(subprocess.Popen([sys.executable, *command], env=variables, **options))
    print(json.dumps([process.wait(PATIENCE) for process in processes]))
finally:
    for process in processes:
        process.kill()
