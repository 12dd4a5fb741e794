import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from bcr_core.attack import graphs
from bcr_core.attack.graphs import MAX_GRAPHS, CudaGraphRunner

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def call_on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@pytest.fixture
def fake_cuda(monkeypatch):
    """Mock torch.cuda on a CPU. It records the calling threads, and asserts that a pool has an existing graph."""
    state = SimpleNamespace(threads=set(), live_pools=[], captures=0, fails=False)

    class Graph:
        def pool(self):
            return self.pool_id

        def replay(self):
            state.threads.add(threading.current_thread())

        def __del__(self):
            if not state.fails:
                state.live_pools.remove(self.pool_id)

    def capture_graph(graph, pool, stream, capture_error_mode):
        state.threads.add(threading.current_thread())
        state.captures += 1
        if state.fails:
            raise RuntimeError("operation not permitted when stream is capturing")
        assert pool in state.live_pools if state.live_pools else pool is None
        graph.pool_id = pool or state.captures
        state.live_pools.append(graph.pool_id)
        return nullcontext()

    stream = SimpleNamespace(wait_stream=id, synchronize=list)
    fakes = {
        "CUDAGraph": Graph,
        "graph": capture_graph,
        "device": nullcontext,
        "stream": nullcontext,
        "current_stream": list,
    }
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(cuda=SimpleNamespace(**fakes)))
    monkeypatch.setattr(graphs, "_get_side_stream", lambda device: stream)
    return state


def test_graphs_share_pool_and_thread(fake_cuda):
    runner = CudaGraphRunner(torch.neg)
    for phase in [0, 0, 0, *range(1, 9), *range(1, 9)]:
        call_on_new_thread(runner, phase, torch.ones(2))
    assert (fake_cuda.captures, len(fake_cuda.threads), fake_cuda.live_pools) == (9, 1, [1] * MAX_GRAPHS)


def test_failed_capture_is_not_retried(fake_cuda):
    fake_cuda.fails = True
    runner = CudaGraphRunner(torch.neg)
    assert [int(runner(0, torch.tensor(n))) for n in range(4)] == [0, -1, -2, -3]
    assert fake_cuda.captures == 1 and "capturing" in runner.failure


@needs_cuda
def test_replay_uses_current_input_across_phases_and_threads():
    weight = torch.randn(64, 64, device="cuda")
    runner = CudaGraphRunner(lambda x: (x @ weight).relu())
    for phase in [0, 0, 0, *range(1, 9), *range(1, 9), 8, 0, 7]:
        x = torch.randn(8, 64, device="cuda")
        torch.testing.assert_close(call_on_new_thread(runner, phase, x), (x @ weight).relu())
    assert runner.failure is None and len(runner.captures) == MAX_GRAPHS


@needs_cuda
def test_host_sync_falls_back_to_eager_and_keeps_cuda_usable():
    runner = CudaGraphRunner(lambda x: x * x.sum().item())
    assert [float(runner(0, torch.full([1], float(n), device="cuda"))) for n in range(4)] == [0, 1, 4, 9]
    assert runner.failure
    assert torch.randn(9, device="cuda").std() > 0
    second_runner = CudaGraphRunner(torch.neg)
    assert [float(second_runner(0, torch.full([1], float(n), device="cuda"))) for n in range(3)] == [0, -1, -2]
    assert second_runner.failure is None
