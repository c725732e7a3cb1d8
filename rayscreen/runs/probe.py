"""Made-up rows, on which a saved or exported model is compared with its original."""

import numpy as np

from rayscreen.deploy.blend import members_of
from rayscreen.deploy.columns import UNSEEN, DateColumn, TextColumn
from rayscreen.deploy.kernel import dense
from rayscreen.deploy.predictor import Predictor
from rayscreen.deploy.steps import Warp

_ROWS = 200
_MOST_CELLS = 2**22


def made_up_values(predictor: Predictor, blanks: bool = True) -> np.ndarray:
    """Rows as `Encoding.read` gives them, with unseen categories, future dates and blanks."""
    encoding, random = predictor.encoding, np.random.default_rng(0)
    n_rows = max(min(_ROWS, _MOST_CELLS // encoding.width), 20)
    scale = np.where(np.isinf(encoding.scale), 1.0, encoding.scale)
    raw = _near_training_rows(predictor, n_rows, random) * scale + encoding.centre
    first_features = np.unique(encoding.owners, return_index=True)[1]
    values = raw[:, first_features]
    for column, feature, cells in zip(encoding.columns, first_features, values.T, strict=True):
        if isinstance(column, TextColumn):
            cells[:] = np.resize(random.permutation(range(UNSEEN, len(column.categories))), n_rows)
            continue
        if isinstance(column, DateColumn):
            cells[:] = np.round(column.first + column.duration * random.uniform(-0.2, 1.2, n_rows))
        if blanks and not np.isnan(encoding.fill[feature]):
            cells[random.integers(n_rows // 4)] = np.nan
    return values


def _near_training_rows(
    predictor: Predictor, n_rows: int, random: np.random.Generator
) -> np.ndarray:
    """Features close to the vectors: far from them, a local kernel is zero whatever its bugs."""
    members = members_of(predictor.machine)
    vectors = next((m.machine.expansion.vectors for m in members if not m.steps), None)
    # After steps, the vectors are not features, so other traces of the training rows stand in.
    if vectors is None and predictor.region is not None:
        centres = predictor.region.centres
        noise = random.normal(0, 0.1, (n_rows, centres.shape[1])) * centres.std(axis=0)
        vectors = centres[random.integers(len(centres), size=n_rows)] + noise
    elif vectors is None and members[0].steps and isinstance(warp := members[0].steps[0], Warp):
        vectors = np.nan_to_num(warp.high, posinf=0, neginf=0)
    if vectors is None or vectors.ndim == 1 or vectors.shape[0] == 0:
        return random.standard_normal((n_rows, predictor.encoding.width))
    own, other = (dense(vectors[random.integers(vectors.shape[0], size=n_rows)]) for _ in range(2))
    return own + random.random((n_rows, 1)) ** 4 * (other - own)
