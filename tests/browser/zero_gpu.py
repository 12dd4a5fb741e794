"""`python -m tests.browser.zero_gpu`: run the app under the real `spaces` package on a CPU.

Scheduling, forking and pickling are unmodified. Only the package's weight transfers to the GPU are stubbed.
"""

import os

from spaces import zero
from spaces.zero import gradio as gradio_hooks
from spaces.zero import torch as gpu_moves

if __name__ == "__main__":
    for name in ("patch", "enter_mode", "unpatch", "init", "pack", "move", "size"):
        setattr(gpu_moves, name, lambda *_, **__: 0)
    # Replicates `import spaces` on a Space. Setting the variable earlier would make torch report a GPU.
    os.environ["SPACES_ZERO_GPU"] = "true"
    zero.zerogpu_mode_enable()
    gradio_hooks.patch()

    from tests.helper_models import override_helper_models
    from ui import server
    from ui.hosting import preload

    preload._list_auxiliary_loaders = lambda hosting: []
    with override_helper_models():
        server.serve()
