"""Puts `jobs/` and `configs/` into the wheel for `baton init`.

pyproject.toml can find packages or list them, but not both.
"""

from setuptools import find_packages, setup

EXAMPLES = {f"runner.shipped.{folder}": folder for folder in ("jobs", "configs")}

setup(
    packages=[*find_packages(include=["hardware*", "runner*", "trainer*"]), *EXAMPLES],
    package_dir=EXAMPLES,
    package_data={"": ["*.yaml", "*.html"], **{package: ["**/*"] for package in EXAMPLES}},
    exclude_package_data={"": ["*.pyc"]},
    include_package_data=False,
)
