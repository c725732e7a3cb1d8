"""The report's plain words for models, parameters and scores, and how it writes numbers."""

import math
from typing import Any

from markupsafe import Markup

MODELS = {
    "svr": "support vector regression",
    "tsvr": "twin support vector regression (Peng's)",
    "twsvr": "twin support vector regression",
    "svc": "support vector classification",
    "twsvm": "twin support vector classification",
}
PARAMETERS = {
    "kernel": "how the likeness of two rows is measured",
    "C": "the cost of an error: larger follows the data more closely",
    "gamma": "how local the model is: larger allows finer detail",
    "epsilon": "the error that costs nothing, in standard deviations of the target",
    "ridge": "smoothing: larger gives a simpler model",
    "degree": "the degree of the polynomial",
    "coef0": "the weight of the polynomial's lower powers",
    "class_weight": "how much each class counts",
}
METRICS = {
    "RMSE": "the typical error, in the target's units, with large errors counting more",
    "MAE": "the average error, in the target's units",
    "MSE": "the average squared error",
    "R²": "the share of the target's variation that is explained (1 is perfect, 0 is no skill)",
    "MAPE": "the average error as a percentage of the actual value",
    "accuracy": "the share of rows given the right class",
    "balanced accuracy": "the share of rows given the right class, averaged over the classes",
    "macro F1": "precision and recall together, averaged over the classes (1 is perfect)",
    "MCC": "the correlation of predicted and actual classes (1 is perfect, 0 is no skill)",
    "ROC AUC": "how well the two classes are told apart (1 is perfect, 0.5 is no skill)",
}
PERCENTAGES = ("MAPE", "accuracy", "balanced accuracy")
BASELINES = {
    "gradient boosting": "Gradient boosting (untuned)",
    "ridge": "A linear model (ridge)",
    "mean": "Always the average",
    "majority": "Always the commonest class",
}
STATUSES = {
    "ok": "scored",
    "failed": "failed",
    "timed_out": "timed out",
    "unconverged": "did not converge",
    "pruned": "pruned",
}
STOPS = {
    "interrupt": "The search was interrupted",
    "time_budget": "The search used up its time budget",
}


def number(value: Any, digits: int = 4) -> str:
    """A value as people read it: few digits, and exponents only at the extremes."""
    if not isinstance(value, int | float) or isinstance(value, bool):
        return "–" if value is None else str(value)
    if math.isnan(value):
        return "–"
    if 1000 <= abs(value) < 1e9 and (abs(value) >= 10 ** (digits - 1) or value == int(value)):
        return f"{value:,.0f}"
    return f"{value + 0.0:.{digits}g}"


def score(value: float | None, metric: str, digits: int = 4) -> str:
    if metric in PERCENTAGES and value is not None and not math.isnan(value):
        return f"{number(100 * value, digits)}%"
    return number(value, digits)


def breakable(name: str) -> Markup:
    """A name that may wrap after its underscores, and so need not within a word."""
    return Markup("_<wbr>").join(name.split("_"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return counted(max(round(seconds), 1), "second")
    if seconds < 2 * 3600:
        return counted(round(seconds / 60), "minute")
    return f"{seconds / 3600:,.1f} hours"
