"""Fast, exact hyperparameter search for support vector regression."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayscreen.deploy.modelfile import load
    from rayscreen.errors import RayscreenError
    from rayscreen.models.scaling import LearntScaler
    from rayscreen.models.spectra import SpectraTransformer
    from rayscreen.models.svc import SVC
    from rayscreen.models.svr import SVR
    from rayscreen.models.twin import TSVR, TWSVR
    from rayscreen.models.twsvm import TWSVM
    from rayscreen.runs.encoder import TableEncoder
    from rayscreen.runs.export.write import export_onnx
    from rayscreen.runs.package import save
    from rayscreen.runs.tables.read import read_table
    from rayscreen.search.engines.ray_tune.session import ray_session
    from rayscreen.search.searchcv import SearchCV

__version__ = "0.2.1"
__all__ = [
    "SVC",
    "SVR",
    "TSVR",
    "TWSVM",
    "TWSVR",
    "LearntScaler",
    "RayscreenError",
    "SearchCV",
    "SpectraTransformer",
    "TableEncoder",
    "export_onnx",
    "load",
    "ray_session",
    "read_table",
    "save",
]

# Imported on first use, so that loading a model pays for neither scikit-learn nor numba.
_HOMES = {
    "SVR": "models.svr",
    "SVC": "models.svc",
    "TSVR": "models.twin",
    "TWSVR": "models.twin",
    "TWSVM": "models.twsvm",
    "LearntScaler": "models.scaling",
    "SpectraTransformer": "models.spectra",
    "SearchCV": "search.searchcv",
    "load": "deploy.modelfile",
    "save": "runs.package",
    "read_table": "runs.tables.read",
    "TableEncoder": "runs.encoder",
    "export_onnx": "runs.export.write",
    "ray_session": "search.engines.ray_tune.session",
    "RayscreenError": "errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rayscreen' has no attribute {name!r}")
    return getattr(import_module(f"rayscreen.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
