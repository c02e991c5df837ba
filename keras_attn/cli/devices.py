import os
import shutil
import sys

from keras_attn.ops import backend

_NO_CUDA = (
    "This machine has NVIDIA's driver, but no GPU is visible. TensorFlow needs the CUDA libraries "
    "of `pip install 'keras-attn[gpu]'`, and TF_CPP_MIN_LOG_LEVEL=0 shows what it looked for."
)


def gpu_name() -> str | None:
    if not backend.gpu_visible():
        return None
    if backend.on("jax"):
        import jax

        return jax.devices()[0].device_kind
    if backend.on("torch"):
        import torch

        return torch.cuda.get_device_name()
    from tensorflow import config

    first = config.get_visible_devices("GPU")[0]
    return config.experimental.get_device_details(first).get("device_name", first.name)


def show_device(verb: str = "Training") -> None:
    """Name the one device in use, and the cure if a GPU seems to go unused."""
    name = gpu_name()
    line = f"{verb} on the GPU ({name})." if name else f"{verb} on the CPU."
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    unused = not (name or hidden) and backend.on("tensorflow") and shutil.which("nvidia-smi")
    print(f"{line} {_NO_CUDA}" if unused else line, file=sys.stderr, flush=True)
