"""XLA's compiler for a GPU that is not there. It comes with `jax[cuda12]`, and needs no driver."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import jax
import keras
from jax.experimental import topologies

from workloads.steps import Way, jax_passes, tensorflow_passes


class Card(NamedTuple):
    """What the compiler must know of a card. Memories are in KiB, and the bandwidth in GB/s."""

    name: str
    capability: tuple[int, int]
    cores: int
    units_per_core: int
    threads_per_core: int
    shared_per_core: int
    shared_per_block: int
    cache: int
    memory: int
    bandwidth: int
    gigahertz: float

    def device(self) -> Any:
        major, minor = self.capability
        limits = {
            "core_count": self.cores,
            "fpus_per_core": self.units_per_core,
            "clock_rate_ghz": self.gigahertz,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": self.threads_per_core,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "registers_per_block_limit": 2**16,
            "registers_per_core_limit": 2**16,
            "shared_memory_per_block": 48 * 1024,
            "shared_memory_per_block_optin": self.shared_per_block * 1024,
            "shared_memory_per_core": self.shared_per_core * 1024,
            "l2_cache_size": self.cache * 1024,
            "device_memory_size": self.memory * 1024,
            "memory_bandwidth": self.bandwidth * 10**9,
            "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        }
        fields = " ".join(f"{name}: {value}" for name, value in limits.items())
        config = (
            f'gpu_device_info {{ {fields} }} platform_name: "CUDA" '
            f'dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{self.name}"'
        )
        return topologies.get_topology_desc(
            platform="cuda", topology="1x1x1", target_config=config
        ).devices[0]


CARDS = {
    "T4": Card("Tesla T4", (7, 5), 40, 64, 1024, 64, 64, 4096, 15 * 2**20, 320, 1.59),
    "H100": Card("NVIDIA H100", (9, 0), 132, 128, 2048, 228, 227, 51200, 79 * 2**20, 3352, 1.98),
}


def scratch_bytes(way: Way, shapes: list[tuple[int, ...]], card: Card) -> int:
    """What a training step needs beyond its arguments and results. The last input has a mask."""
    compile_for = _from_jax if keras.backend.backend() == "jax" else _from_tensorflow
    return compile_for(way, shapes, keras.config.dtype_policy().compute_dtype, card)


def _from_tensorflow(way: Way, shapes: list[tuple[int, ...]], dtype: str, card: Card) -> int:
    import tensorflow as tf
    from jax.interpreters import mlir
    from jaxlib.xla_client import DeviceList

    passes = tensorflow_passes(way)
    step = tf.function(
        lambda *x: passes(list(x[1:]), x[0], None), jit_compile=True, autograph=False
    )
    specs = [tf.TensorSpec(shapes[-1][:-1], "bool"), *(tf.TensorSpec(x, dtype) for x in shapes)]
    gpus = [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    details = {"device_name": card.name, "compute_capability": card.capability}
    with (
        mock.patch.object(tf.config, "get_visible_devices", return_value=gpus),
        mock.patch.object(tf.config.experimental, "get_device_details", return_value=details),
    ):
        text = step.experimental_get_compiler_ir(*specs)(stage="stablehlo")
    # StableHLO has no copy. A conversion to the same type is one.
    text, device = text.replace("mhlo.copy", "stablehlo.convert"), card.device()
    with mlir.make_ir_context():
        compiled = device.client.compile(mlir.ir.Module.parse(text), DeviceList((device,)))
    return compiled.get_compiled_memory_stats().temp_size_in_bytes


def _from_jax(way: Way, shapes: list[tuple[int, ...]], dtype: str, card: Card) -> int:
    sharding = jax.sharding.SingleDeviceSharding(card.device())

    def spec(shape: tuple[int, ...], dtype: str) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    values = [spec(weight.shape, weight.dtype) for weight in way.weights]
    inputs, mask = [spec(shape, dtype) for shape in shapes], spec(shapes[-1][:-1], "bool")
    with _jax_sees(card):
        lowered = jax.jit(jax_passes(way)).lower(values, inputs, mask, None)
    return lowered.compile().memory_analysis().temp_size_in_bytes


@contextlib.contextmanager
def _jax_sees(card: Card) -> Iterator[None]:
    """Keras and our layers then choose as they would on that card, cuDNN's attention included."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    capability = "{}.{}".format(*card.capability)
    gpus = [SimpleNamespace(platform="gpu", device_kind=card.name, compute_capability=capability)]
    bridge = SimpleNamespace(
        get_backend=lambda: SimpleNamespace(platform_version="cuda"), local_devices=lambda **_: gpus
    )
    with (
        mock.patch.object(jax, "default_backend", return_value="gpu"),
        mock.patch.object(jax, "devices", return_value=gpus),
        mock.patch.object(jax, "local_devices", return_value=gpus),
        mock.patch.object(cudnn, "xla_bridge", bridge),
    ):
        yield
