import hashlib
import io
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pooch
import pytest

from keras_attn.data.corpora.downloads import data_folder, fetch

CONTENT = b"0123456789" * 20_000
SHA256 = hashlib.sha256(CONTENT).hexdigest()
BODIES = {"/whole": CONTENT, "/cut": CONTENT[:1000], "/other": CONTENT[::-1]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/hang-up":
            return
        if self.path not in BODIES:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        self.wfile.write(BODIES[self.path])

    def log_message(self, *args):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_file_downloads_once_for_every_user(host, tmp_path, monkeypatch):
    monkeypatch.setattr(pooch.get_logger().handlers[0], "stream", log := io.StringIO())
    path = tmp_path / "corpus" / "train.csv"
    assert fetch(f"{host}/whole", path, SHA256).read_bytes() == CONTENT
    assert path.stat().st_mode & stat.S_IROTH
    assert f"Downloading data from '{host}/whole'" in log.getvalue()
    assert fetch(f"{host}/gone", path, SHA256) == path


@pytest.mark.parametrize("route", ["cut", "other", "gone", "hang-up"])
def test_a_failed_download_leaves_nothing_and_says_what_to_put_where(host, tmp_path, route):
    path = tmp_path / "train.csv"
    with pytest.raises(OSError, match="Could not download") as caught:
        fetch(f"{host}/{route}", path, SHA256)
    assert f"Fetch {host}/{route} another way and save it as {path}" in str(caught.value)
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_leaves_nothing(host, tmp_path, monkeypatch):
    def interrupt(self, url, file, _):
        Path(file).write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fetch(f"{host}/whole", tmp_path / "train.csv", SHA256)
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_file_in_the_cache_is_refused_and_kept(host, tmp_path):
    path = tmp_path / "train.csv"
    path.write_text("mine")
    with pytest.raises(ValueError, match=r"wrong checksum.*Delete it"):
        fetch(f"{host}/whole", path, SHA256)
    assert path.read_text() == "mine"


def test_the_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("KERAS_ATTN_DATA", "")
    assert data_folder() == tmp_path / "keras_attn"
    monkeypatch.setenv("KERAS_ATTN_DATA", str(tmp_path / "mine"))
    assert data_folder() == tmp_path / "mine"
