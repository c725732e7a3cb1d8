"""Where trials run. An engine is `run(coordinator, objective, settings, announce)`."""
