"""The Ray Tune engine. `session` starts or joins Ray, and `engine` runs a search on it."""
