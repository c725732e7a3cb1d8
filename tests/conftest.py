import os
import signal
import tempfile
import uuid
from pathlib import Path

# onnxruntime reports usage to its maker unless told not to before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# No test may join, list or end a service of the developer's. This folder is never made.
os.environ["RAYSCREEN_HOME"] = str(Path(tempfile.gettempdir(), f"rayscreen-{uuid.uuid4()}"))


# A shell starts background jobs with Ctrl-C ignored, and the tests that send it need it to arrive.
signal.signal(signal.SIGINT, signal.default_int_handler)
