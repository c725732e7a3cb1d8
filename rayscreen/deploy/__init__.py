"""The model file and its predictor. Needs neither Ray, Optuna nor scikit-learn."""
