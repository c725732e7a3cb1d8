"""The estimators: each reduces its model to problem (1)."""
