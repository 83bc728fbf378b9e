"""Ships the top-level `patches/` folder inside the package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["openrlhf_purm*"]), "openrlhf_purm_patches"],
    package_dir={"openrlhf_purm_patches": "patches"},
    package_data={"": ["*.patch", "*.html", "templates/*.jinja", "*.yaml", "py.typed"]},
)
