"""Row-parallel layers, with two processes as the ranks. On a GPU they share it."""

import copy
import pickle

import pytest
from samples import assert_linear

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

import garfish.torch  # noqa: E402

RANKS = 2
INPUTS = 384  # So that the shards cut a group.


class Rank:
    def __init__(self, device):
        torch.manual_seed(0)
        self.device = device
        self.dense = torch.nn.Linear(INPUTS, 48, device=device, dtype=torch.bfloat16)
        self.communicator = garfish.torch.Communicator(None, device, 300, 48, timeout_seconds=30)
        self.layer = garfish.torch.RowParallelLinear.from_linear(self.dense, self.communicator)

    def input(self, *rows):
        """The whole of x, and this rank's columns."""
        x = torch.randn(*rows, INPUTS, dtype=torch.bfloat16)
        return x, x.chunk(RANKS, -1)[dist.get_rank()].to(
            self.device, memory_format=torch.contiguous_format, copy=True
        )

    def check_sums(self):
        assert self.layer.communicator is self.communicator
        assert self.communicator.transport == ("all_gather" if self.device == "cpu" else "peer_memory")
        weights = garfish.torch.Linear.from_linear(self.dense).weights()
        for rows in ((1,), (3, 100)):
            x, own = self.input(*rows)
            y = self.layer(own).float().cpu()
            assert_linear(y, x.double(), weights, 2.0**-8)
            results = [torch.empty_like(y) for _ in range(RANKS)]
            dist.all_gather(results, y)
            assert torch.equal(*results)
            residual = torch.randn(*rows, 48, dtype=torch.bfloat16)
            with_residual = self.layer(own, residual=residual.to(self.device))
            assert torch.equal(with_residual.cpu(), y.bfloat16() + residual)

    def check_module(self):
        _, x = self.input(4)
        other = copy.deepcopy(self.layer)
        other.packed.zero_()
        other.load_state_dict(self.layer.state_dict())
        assert torch.equal(other(x), self.layer(x))
        with pytest.raises(TypeError, match="save its layers with state_dict"):
            pickle.dumps(self.layer)
        with pytest.raises(RuntimeError, match="have no gradients"):
            self.layer(x.requires_grad_()).sum().backward()

    def check_operator(self):
        layer, communicator = self.layer, self.communicator
        arguments = (
            self.input(2, 3)[1],
            layer.packed,
            layer._operator.description,
            None,
            communicator._name,
            communicator._order,
        )
        torch.library.opcheck(torch.ops.garfish.row_parallel_linear.default, arguments)

    def check_compiling(self):
        def model(x):
            """Each rank ignores a sum that the other needs."""
            return [self.layer(x), self.layer(-x)][dist.get_rank()]

        backend = "inductor" if self.device == "cpu" else "aot_eager"
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
        compiled(self.input(3)[1])
        with torch.compiler.set_stance("fail_on_recompile"):
            for rows in (2, 300):
                _, x = self.input(rows)
                assert torch.equal(compiled(x), model(x))

    def check_capture(self):
        x, graph = self.input(5)[1], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = self.layer(x)
        for _ in range(3):
            x.copy_(self.input(5)[1])
            graph.replay()
            assert torch.equal(y, self.layer(x))


def be_rank(index, device, store):
    dist.init_process_group("gloo", store.as_uri(), rank=index, world_size=RANKS)
    rank = Rank(device)
    rank.check_sums()
    rank.check_module()
    rank.check_operator()
    rank.check_compiling()
    if device != "cpu":
        rank.check_capture()
    rank.communicator.check()

    first_alone = dist.new_group([0])
    if index == 0:
        assert garfish.torch.Communicator(first_alone, device, 1, 1).ranks == 1
    else:
        with pytest.raises(ValueError, match="holds this process"):
            garfish.torch.Communicator(first_alone, device, 1, 1)
    dist.barrier()
    dist.destroy_process_group()


def test_two_processes(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Such memory cannot be shared over CUDA IPC, and no operand may need to be.
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    torch.multiprocessing.spawn(be_rank, (device, tmp_path / "store"), RANKS)


def test_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        garfish.torch.Communicator(None, "cpu", 1, 1)
