import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import rayscreen

ROOT = Path(rayscreen.__file__).parent
LAYERS = [
    *("errors", "system", "compiled", "deploy", "qp", "models"),
    *("search", "runs", "service", "cli", "__main__"),
]
MODULES = sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"})


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(path):
    for node in nodes(path):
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


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions or for type checking count too."""
    parts = {path: path.relative_to(ROOT.parent).with_suffix("").parts for path in MODULES}
    modules = {".".join(parts[path]).removesuffix(".__init__"): path for path in MODULES}
    graph = TopologicalSorter()
    for module, path in modules.items():
        for imported in map(".".join, imports(path)):
            graph.add(module, imported if imported in modules else imported.rpartition(".")[0])
    order = list(graph.static_order())  # a CycleError lists the circle
    assert order.index("rayscreen.qp.solve") < order.index("rayscreen.search.searchcv")


def test_no_two_files_or_classes_share_a_name():
    homes = defaultdict(list)
    for path in MODULES:
        names = [node.name for node in nodes(path) if isinstance(node, ast.ClassDef)]
        for name in names if path.stem == "__init__" else [path.name, *names]:
            homes[name].append(path.relative_to(ROOT).as_posix())
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
