"""What the report shows of the winning model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rayscreen.runs.report.inputs import Predictions
from rayscreen.runs.report.plot import Plot, Scale

MAX_DOTS = 3000
MAX_CLASSES = 12


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    length: float  # from 0 to 1


@dataclass(frozen=True)
class Confusion:
    """Counts by actual class (rows) and predicted class, for the most frequent classes."""

    classes: list[str]
    counts: list[list[int]]
    totals: list[int]
    classes_left_out: int


def bars(values: Mapping[str, float | None]) -> list[Bar]:
    known = {label: value for label, value in values.items() if value is not None}
    longest = max(known.values(), default=0.0)
    return [
        Bar(label, value, value / longest if value > 0 else 0.0) for label, value in known.items()
    ]


def prediction_plots(predictions: Predictions, target: str) -> list[Plot]:
    actual, predicted = predictions.actual, predictions.predicted
    residuals = actual - predicted
    ends = [min(actual.min(), predicted.min()), max(actual.max(), predicted.max())]
    widest = np.abs(residuals).max()
    fit = Plot(
        "Predicted against actual",
        Scale.around(f"actual {target}", ends),
        Scale.around("predicted", ends),
    )
    fit.add_line(((end, end) for end in (fit.x.low, fit.x.high)), "ideal")
    errors = Plot(
        "Residuals",
        Scale.around(f"predicted {target}", [predicted.min(), predicted.max()]),
        Scale.around("actual − predicted", [-widest, widest]),
    )
    errors.add_line(((end, 0) for end in (errors.x.low, errors.x.high)), "ideal")
    # Evenly spaced in the order of the residuals, so the largest either way are always drawn.
    picks = np.linspace(0, len(actual) - 1, min(len(actual), MAX_DOTS)).round().astype(int)
    for row in np.argsort(residuals)[picks]:
        fit.add_dot(actual[row], predicted[row], "point", cell=1)
        errors.add_dot(predicted[row], residuals[row], "point", cell=1)
    return [fit, errors]


def typical_errors(predictions: Predictions) -> list[float]:
    """The errors that half, and nine tenths, of the predictions stay within."""
    errors = np.abs(predictions.actual - predictions.predicted)
    return np.quantile(errors, [0.5, 0.9], method="inverted_cdf").tolist()


def confusion(predictions: Predictions) -> Confusion:
    totals = Counter(predictions.actual)
    present = totals + Counter(predictions.predicted)
    classes = sorted(label for label, _ in present.most_common(MAX_CLASSES))
    pairs = Counter(zip(predictions.actual, predictions.predicted, strict=True))
    return Confusion(
        classes,
        [[pairs[actual, predicted] for predicted in classes] for actual in classes],
        [totals[label] for label in classes],
        len(present) - len(classes),
    )
