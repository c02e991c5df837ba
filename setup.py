"""The packages. pyproject.toml cannot both find ours, and add folders from outside them."""

from setuptools import find_packages, setup

SAMPLES = {f"keras_attn.samples.{x.replace('/', '.')}": x for x in ("examples", "docs/tickets")}

setup(packages=[*find_packages(include=["keras_attn*"]), *SAMPLES], package_dir=SAMPLES)
