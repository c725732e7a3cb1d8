"""pyproject.toml lists what the code imports, and nothing else."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from tests.test_layers import imports

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def names(requirements):
    return {re.match(r"[\w-]+", line)[0].lower().replace("_", "-") for line in requirements}


def imported_by(folder):
    modules = {package for path in (ROOT / folder).rglob("*.py") for package, *_ in imports(path)}
    providers = packages_distributions()
    foreign = modules - sys.stdlib_module_names - {"rayscreen", "tests"}
    return names(providers.get(module, [module])[0] for module in foreign)


def test_the_package_imports_exactly_its_dependencies():
    read_as_data = {"plotly"}  # the report inlines its script
    assert imported_by("rayscreen") | read_as_data == names(
        PROJECT["dependencies"] + EXTRAS["onnx"]
    )


def test_the_tests_import_only_what_their_extra_installs():
    assert imported_by("tests") <= names(PROJECT["dependencies"] + EXTRAS["onnx"] + EXTRAS["test"])
