"""Ray reads some of its safe settings on import, so import it before any test module does."""

from rayscreen.search.engines.ray_tune.settings import IMPORT_SETTINGS, environment

with environment(IMPORT_SETTINGS):
    import ray  # noqa: F401
