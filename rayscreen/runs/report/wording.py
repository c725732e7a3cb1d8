"""Plain words for the terms that the report uses."""

MODELS = {
    "svr": "support vector regression",
    "tsvr": "twin support vector regression (Peng's)",
    "twsvr": "twin support vector regression",
    "svc": "support vector classifier",
    "twsvm": "twin support vector classifier",
}
PARAMETERS = {
    "model": "The family of model.",
    "kernel": "How the likeness of two rows is measured.",
    "C": "The cost of an error. Larger follows the data more closely.",
    "gamma": "How local the model is. Larger allows finer detail.",
    "epsilon": "Errors below this, in standard deviations of the target, cost nothing.",
    "ridge": "Smoothing. Larger gives a simpler model.",
    "degree": "The degree of the polynomial.",
    "coef0": "The weight of the polynomial's lower powers.",
    "class_weight": "How much each class counts.",
}
METRICS = {
    "RMSE": "the typical error, in the target's units, with large errors counting more",
    "MAE": "the average error, in the target's units",
    "MSE": "the average squared error",
    "R²": "the share of the target's variation that is explained: 1 is perfect, 0 is no skill",
    "MAPE": "the average error as a share of the actual value",
    "accuracy": "the share of rows given the right class",
    "balanced accuracy": "the share of rows given the right class, averaged over the classes",
    "macro F1": "precision and recall together, averaged over the classes: 1 is perfect",
    "MCC": "the correlation of predicted and actual classes: 1 is perfect, 0 is no skill",
    "ROC AUC": "how well the two classes are told apart: 1 is perfect, 0.5 is no skill",
}
BASELINES = {
    "mean": "Always the average",
    "ridge": "A linear model (ridge)",
    "majority": "Always the commonest class",
}
STATUSES = {
    "failed": "Failed",
    "timed_out": "Ran out of time",
    "unconverged": "Did not converge",
    "pruned": "Dropped early as hopeless",
}
STOPS = {
    "interrupt": "The search was interrupted",
    "time_budget": "The search used up its time budget",
}
