"""Builds the C++ extension; everything else is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

ParallelCompile().install()
flags = ["-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi", "-pthread"]
setup(
    ext_modules=[
        Pybind11Extension(
            "pilr._native",
            sorted(glob("cpp/**/*.cpp", recursive=True)),
            depends=sorted(glob("cpp/**/*.hpp", recursive=True)),
            cxx_std=17,
            extra_compile_args=flags,
            extra_link_args=["-pthread"],
        )
    ]
)
