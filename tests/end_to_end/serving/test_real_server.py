"""A real `tensorflow_model_server`, if one is on the PATH, with the manual's batching settings."""

import base64
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from exporting import with_random_weights
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

import keras_attn as ka

SERVER = shutil.which("tensorflow_model_server")
pytestmark = pytest.mark.skipif(not SERVER, reason="tensorflow_model_server is not on the PATH.")

MANUAL = Path(__file__).parents[3] / "docs/serving.md"
TEXTS = ["the food was good", "", "今天 好吃", "caf\ufffd", "slow " * 200_000]
RAW = [text.encode().replace("\ufffd".encode(), b"\xe9") for text in TEXTS]


@pytest.fixture(scope="module", params=["classifier", "translator"])
def exported(request, tmp_path_factory):
    """The server's command, less where it listens, and what the model itself answers."""
    folder, small = tmp_path_factory.mktemp("served"), {"width": 8, "max_length": 16}
    tokenizer = ka.Tokenizer.train(TEXTS[:3])
    with pytest.warns(UserWarning, match="cut to 16"):  # noqa: PT031
        if request.param == "classifier":
            model = with_random_weights(ka.TextClassifier(tokenizer, ["a", "b"], **small))
            expected = {"label": model.classify(TEXTS), "probabilities": model.probabilities(TEXTS)}
        else:
            model = with_random_weights(ka.TransformerTranslator(tokenizer, num_layers=1, **small))
            expected = {"translation": model.translate(TEXTS)}
    ka.export(model, folder / "model")
    settings = re.findall(r"^\w+ \{ value: .*\}$", MANUAL.read_text("utf-8"), re.MULTILINE)
    assert settings
    (folder / "batching.txt").write_text("\n".join(settings))
    flags = {
        "model_name": "model",
        "model_base_path": folder / "model",
        "enable_batching": "true",
        "batching_parameters_file": folder / "batching.txt",
        "max_num_load_retries": 0,
    }
    return [SERVER, *(f"--{name}={value}" for name, value in flags.items())], expected


def check(answer, expected):
    for name, column in expected.items():
        if name == "probabilities":
            np.testing.assert_allclose(answer[name], column, atol=1e-4)
        else:
            assert [tf.compat.as_text(text) for text in answer[name]] == column


def test_grpc_gives_the_models_own_answers(exported):
    command, expected = exported
    # A Unix socket and no port, since the server cannot listen on loopback alone.
    with tempfile.TemporaryDirectory() as folder:
        server = subprocess.Popen([*command, "--port=0", f"--grpc_socket_path={folder}/socket"])
        try:
            with grpc.insecure_channel(f"unix:{folder}/socket") as channel:
                stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
                for signature in ("serving_default", "explain"):
                    request = predict_pb2.PredictRequest(
                        model_spec={"name": "model", "signature_name": signature},
                        inputs={"text": tf.make_tensor_proto(RAW)},
                    )
                    outputs = stub.Predict(request, timeout=120, wait_for_ready=True).outputs
                    check({name: tf.make_ndarray(outputs[name]) for name in outputs}, expected)
        finally:
            server.kill()
            server.wait()


def test_rest_gives_the_models_own_answers_by_row_and_by_column(exported):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("The server would listen beyond loopback without a network namespace.")
    command, expected = exported
    rows = [*TEXTS[:3], {"b64": base64.b64encode(RAW[3]).decode()}, TEXTS[4]]
    bodies = [{"signature_name": "explain", "inputs": {"text": rows}}]
    bodies += [{"instances": [row]} for row in rows]
    session = [*isolated, sys.executable, Path(__file__).with_name("rest_session.py"), *command]
    printed = subprocess.check_output(session, input=json.dumps(bodies).encode())

    by_column, *by_row = json.loads(printed)
    check(by_column["outputs"], expected)
    assert len(by_column["outputs"]["tokens"]) == len(by_column["outputs"]["weights"]) == len(rows)
    check({name: [one["predictions"][0][name] for one in by_row] for name in expected}, expected)
