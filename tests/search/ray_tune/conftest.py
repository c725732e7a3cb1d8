"""Ray reads some of its safe settings on import, so import it before any test module does."""

import shutil

import pytest

from rayscreen.search.engines.ray_tune import settings

with settings.environment(settings.IMPORT_SETTINGS):
    import ray  # noqa: F401


@pytest.fixture(scope="module")
def private_folder():
    """For a module's cluster, with its token."""
    folder = settings.make_private_folder()
    with settings.ensured_token(folder):
        yield folder
    shutil.rmtree(folder, ignore_errors=True)
