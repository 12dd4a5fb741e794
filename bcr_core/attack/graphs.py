"""CUDA graph capture and replay, which removes the launch overhead of thousands of small kernels per step."""

import logging
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
MAX_GRAPHS = 4

logger = logging.getLogger(__name__)


@dataclass
class _Capture(Generic[T]):
    graph: torch.cuda.CUDAGraph
    x: Tensor  # the static input buffer
    result: T  # the static output buffer


class CudaGraphRunner(Generic[T]):
    """Runs `function` eagerly on the first call of each phase, as a warm-up, and replays a captured graph afterwards.

    A result is valid until the next call. If a capture fails or runs out of memory, that call and all later ones run
    eagerly.
    """

    def __init__(self, function: Callable[[Tensor], T]) -> None:
        self.function = function
        self.warmed_up: set[Hashable] = set()
        self.captures: dict[Hashable, _Capture[T]] = {}  # oldest first
        self.failure: str | None = None
        # A server resumes a job on whichever thread is free, and a graph refers to its own thread's cuBLAS handle.
        self.thread = ThreadPoolExecutor(1, "cuda-graphs")

    def __call__(self, phase: Hashable, x: Tensor) -> T:
        if self.failure is None:
            try:
                return self.thread.submit(self._run_step, phase, x).result()
            except RuntimeError as error:  # an error in `function` itself is raised again by the eager call
                self.failure = str(error).partition("\n")[0]
            logger.info("Running eagerly, without CUDA graphs: %s", self.failure)
            self.captures.clear()
        return self.function(x)

    def _run_step(self, phase: Hashable, x: Tensor) -> T:
        with torch.cuda.device(x.device):
            if phase not in self.warmed_up:
                self.warmed_up.add(phase)
                return self._warm_up(x)
            if phase not in self.captures:
                self.captures[phase] = self._capture_graph(x)
                if len(self.captures) > MAX_GRAPHS:
                    del self.captures[next(iter(self.captures))]
            capture = self.captures[phase]
            capture.x.copy_(x)
            capture.graph.replay()
            return capture.result

    def _warm_up(self, x: Tensor) -> T:
        """Return `function(x)`, run eagerly on the capture stream so that workspaces are allocated outside a graph."""
        stream = _get_side_stream(x.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = self.function(x)
        stream.synchronize()
        return result

    def _capture_graph(self, x: Tensor) -> _Capture[T]:
        # The graphs share a memory pool. It is freed with its last graph, so the handle comes from an existing graph.
        pool = next((capture.graph.pool() for capture in self.captures.values()), None)
        graph = torch.cuda.CUDAGraph()
        x = x.clone()
        with torch.cuda.graph(graph, pool, _get_side_stream(x.device), capture_error_mode="thread_local"):
            result = self.function(x)
        return _Capture(graph, x, result)


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
