"""A user's script, which imports Ray before rayscreen and waits to be looked at."""

import json
import os
import signal
import sys

import numpy as np
import ray

from rayscreen import RayscreenError
from rayscreen.search.engines.ray_tune.session import ray_session
from tests.search.ray_tune.tools import PATIENCE, search

before = dict(os.environ)
with ray_session(workers=1):
    with ray_session():
        pass
    home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote())
    probe = ray.remote(max_calls=1)(lambda: ("ray.tune" in sys.modules, np.random.rand()))
    own = probe.options(runtime_env={"env_vars": {"OMP_NUM_THREADS": "2"}})
    if "search" in sys.argv and sys.platform == "linux":
        preloaded, draws = zip(
            *ray.get([each.remote() for each in (probe, probe, own)]), strict=True
        )
        assert preloaded == (True, True, False)
        assert len(set(draws)) == 3
    done = len(search().results) if "search" in sys.argv else 0
    print(json.dumps({"home": home, "done": done, "cpus": ray.cluster_resources()["CPU"]}))
    input()
changed = {name for name, _ in set(os.environ.items()) ^ set(before.items())}
if not (child := os.fork()):
    signal.alarm(PATIENCE)
    try:
        with ray_session():
            os._exit(1)
    except RayscreenError as error:
        os._exit(int("in a fork" not in str(error)))
assert os.waitpid(child, 0)[1] == 0
print(json.dumps({"changed": sorted(changed), "running": ray.is_initialized()}))
input()
