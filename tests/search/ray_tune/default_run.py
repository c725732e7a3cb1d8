"""A user's script, which imports Ray before rayscreen and waits to be looked at."""

import json
import os
import sys

import ray

from rayscreen.search.engines.ray_tune.session import ray_session
from tests.search.ray_tune.tools import search

before = dict(os.environ)
with ray_session(workers=1):
    with ray_session():
        pass
    home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote())
    done = len(search().results) if "search" in sys.argv else 0
    print(json.dumps({"home": home, "done": done, "cpus": ray.cluster_resources()["CPU"]}))
    input()
changed = {name for name, _ in set(os.environ.items()) ^ set(before.items())}
print(json.dumps({"changed": sorted(changed), "running": ray.is_initialized()}))
input()
