"""The process that holds a local cluster: `python head.py CPUS FOLDER`.

Starting the head here, not in the user's process, makes the safe settings hold even if the user
has imported Ray already. It prints one line of JSON when the cluster is up. It removes every
process and file of the cluster when its input gives a line or ends, as it does if the driver is
killed.
"""

import gc
import json
import os
import shutil
import sys
import threading
import time
from contextlib import suppress

import psutil


def main(cpus: int, folder: str) -> None:
    gc.disable()  # This process only imports and waits.
    threading.Thread(target=_hold_cluster, args=[cpus], daemon=True).start()
    sys.stdin.readline()
    _kill_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Ray's exit hooks would wait for the processes that are gone.


def _hold_cluster(cpus: int) -> None:
    try:
        outcome = _start(cpus)
    except Exception as error:
        outcome = {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(outcome), flush=True)
    threading.Event().wait()  # On Linux, Ray's processes die with the thread that started them.


def _start(cpus: int) -> dict[str, str]:
    import ray

    # With no GPUs declared, Ray does not probe for them.
    context = ray.init("local", num_cpus=cpus, num_gpus=0, log_to_driver=False)
    return {"address": ray.get_runtime_context().gcs_address, "dashboard": context.dashboard_url}


def _kill_descendants() -> None:
    """Nothing in the cluster needs saving, and `ray.shutdown` is slower and leaves stragglers."""
    this = psutil.Process()
    for child in this.children():
        with suppress(psutil.NoSuchProcess):
            child.suspend()  # Or it could start a worker between the listing and the kill.
    doomed = this.children(recursive=True)
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in doomed:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
