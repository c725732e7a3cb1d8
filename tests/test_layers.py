import ast
from pathlib import Path

import pytest

import rayscreen

ROOT = Path(rayscreen.__file__).parent
LAYERS = [
    *("errors", "system", "compiled", "deploy", "qp", "models"),
    *("search", "runs", "cli", "__main__"),
]
MODULES = sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"})


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape this test"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "__version__"}
    if layer == "compiled":
        allowed.add("deploy")  # for the definitions of the kernels
    paths = [p for p in MODULES if p.relative_to(ROOT).with_suffix("").parts[0] == layer]
    assert paths
    for path in paths:
        for package, *inner in imports(path):
            assert package != "rayscreen" or not inner or inner[0] in allowed, (path, inner)
            assert package != "ray" or path.is_relative_to(ROOT / "search" / "engines"), path
            assert layer != "deploy" or package not in ("optuna", "sklearn"), path


def test_every_module_is_in_a_layer():
    assert {p.relative_to(ROOT).with_suffix("").parts[0] for p in MODULES} == set(LAYERS)
