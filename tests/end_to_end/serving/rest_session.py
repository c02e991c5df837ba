"""Start a server, post requests to it, and print the answers: `rest_session.py COMMAND...`.

The server listens on every interface, so this runs in a new network namespace, which has only
loopback. Standard input is a JSON list of request bodies.
"""

import fcntl
import http.client
import json
import socket
import struct
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

PORT = 8501
SET_FLAGS, UP = 0x8914, 1


def ask(path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=120)
    connection.request("POST" if body else "GET", f"/v1/models/{path}", body and json.dumps(body))
    return json.load(connection.getresponse())


def wait_until_loaded(server):
    for _ in range(1200):
        assert server.poll() is None, "The server has stopped."
        try:
            if "AVAILABLE" in str(ask("model")):
                return
        except ConnectionError:
            pass
        time.sleep(0.1)
    raise TimeoutError("The model did not load.")


def main():
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
    bodies = json.load(sys.stdin)
    server = subprocess.Popen([*sys.argv[1:], f"--rest_api_port={PORT}"], stdout=sys.stderr)
    try:
        wait_until_loaded(server)
        with ThreadPoolExecutor(len(bodies)) as threads:  # At once, so that they share batches.
            print(json.dumps(list(threads.map(lambda body: ask("model:predict", body), bodies))))
    finally:
        server.kill()
        server.wait()


if __name__ == "__main__":
    main()
