"""Detects what a CUDA graph cannot capture: reading a value, a data-dependent shape, or a copy from the host."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SYNCHRONISING = {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal", "is_nonzero"}


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__.split(".")[0])
        if function is torch.ops.aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1]):
            self.names.add("nonzero")  # the kernel calls it to convert the mask to indices
        return function(*args, **(kwargs or {}))

    @property
    def synchronising_names(self):
        return self.names & SYNCHRONISING
