"""The Gradio app. The CLI and the Python API do not depend on it.

`views` turns a client's form into an immutable task and renders its jobs as HTML, `queue` schedules and runs the tasks,
and `hosting` holds the server's settings, file storage and ZeroGPU support.

The wheel installs this package as `bcr_studio`, so its modules use relative imports.
"""

import os

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
