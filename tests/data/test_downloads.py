import gc
import hashlib
import http.client
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from keras_attn.data.corpora import loaders

# urllib leaves the socket of a refused request to the collector.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")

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
    gc.collect()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_ATTN_DATA", str(tmp_path))
    monkeypatch.setattr(loaders, "REGISTRY", tmp_path / "registry.txt")
    return tmp_path / "corpus" / "train.csv"


def fetch(url):
    loaders.REGISTRY.write_text(f"corpus/train.csv {SHA256} {url}")
    return loaders.corpus_file("corpus/train.csv")


def test_a_file_loaders_once_for_every_user(host, path, capsys):
    assert fetch(f"{host}/whole").read_bytes() == CONTENT
    assert path.stat().st_mode & stat.S_IROTH
    assert f"Downloading {host}/whole" in capsys.readouterr().err
    assert fetch(f"{host}/gone") == path


@pytest.mark.parametrize("route", ["cut", "other", "gone", "hang-up"])
def test_a_failed_download_leaves_nothing_and_says_what_to_put_where(host, path, route):
    with pytest.raises(OSError, match="Could not download") as caught:
        fetch(f"{host}/{route}")
    assert f"Fetch {host}/{route} another way and save it as {path}" in str(caught.value)
    assert list(path.parent.iterdir()) == []


def test_ctrl_c_leaves_nothing(host, path, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(http.client.HTTPResponse, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fetch(f"{host}/whole")
    assert list(path.parent.iterdir()) == []


def test_a_wrong_file_in_the_cache_is_refused_and_kept(host, path):
    path.parent.mkdir()
    path.write_text("mine")
    with pytest.raises(ValueError, match=r"wrong checksum.*Delete it"):
        fetch(f"{host}/whole")
    assert path.read_text() == "mine"


def test_without_a_chosen_folder_the_users_cache_is_read(path, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_ATTN_DATA", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (cached := tmp_path / "keras_attn/corpus/train.csv").parent.mkdir(parents=True)
    cached.write_bytes(CONTENT)
    assert fetch("nowhere") == cached
