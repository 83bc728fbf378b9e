"""Ships the top-level `patches/` folder inside the package. The rest is in pyproject.toml."""

from setuptools import find_namespace_packages, setup

setup(
    packages=[*find_namespace_packages(include=["openrlhf_purm*"], exclude=["*.__pycache__"]), "openrlhf_purm_patches"],
    package_dir={"openrlhf_purm_patches": "patches"},
    package_data={"": ["*.patch", "*.html", "*.jinja", "*.yaml", "py.typed"]},
)
