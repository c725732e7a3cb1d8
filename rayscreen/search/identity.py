"""What a search was run on, so that a resume on anything else can be refused."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import issparse

from rayscreen.search.objective import Objective
from rayscreen.search.space import Space
from rayscreen.search.space.identity import describe_value


def identify(objective: Objective, space: Space, race: bool) -> dict[str, str]:
    """A digest of each part, under the name by which a message refers to it."""
    scorers = {name: describe_value(call) for name, call in objective.scoring.scorers.items()}
    scoring = [
        scorers,
        objective.scoring.primary(scorers),
        objective.pooled,
        objective.train_scores,
    ]
    parts = {
        "the data's features": objective.X,
        "the data's target": objective.truth,
        "the weights or other fit parameters": [objective.fit_params, objective.score_params],
        "the folds": objective.folds,
        "the search space": json.dumps(space.describe(), sort_keys=True),
        "the estimator": describe_value(objective.estimator),
        "the scoring": scoring,
        "whether to race": race,
    }
    return {name: digest_of(part) for name, part in parts.items()}


def digest_of(value: Any) -> str:
    """A hash of the values alone, the same under every release of the libraries."""
    digest = hashlib.sha256()
    for chunk in _chunks(value):
        digest.update(chunk)
        digest.update(b"\0")
    return digest.hexdigest()


def _chunks(value: Any) -> Iterator[Any]:
    """Bytes that depend on the values, but not on how they lie in memory."""
    if isinstance(value, dict):
        yield from _chunks(sorted(value.items()))
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}".encode()
        for item in value:
            yield from _chunks(item)
    elif hasattr(value, "columns") and hasattr(value, "items"):
        yield from _chunks(list(value.items()))
    elif issparse(value):
        matrix = value.tocsr().sorted_indices()
        yield from _chunks([matrix.shape, matrix.indptr, matrix.indices, matrix.data])
    elif getattr(value, "shape", ()):
        array = np.asarray(value)
        yield str(array.shape).encode()
        numeric = array.dtype.kind in "biuf"
        yield np.ascontiguousarray(array, float) if numeric else repr(array.tolist()).encode()
    else:
        yield repr(describe_value(value)).encode()
