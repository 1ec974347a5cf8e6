"""Each private torch name still means what the tracer takes it to."""

import pytest
import torch
from torch.utils.flop_counter import flop_registry

from shardwright.planner.dense import private


def test_fake_tensors_refuse_what_depends_on_data():
    with private.FakeTensorMode():
        for read in (torch.Tensor.item, torch.Tensor.nonzero):
            with pytest.raises(private.DATA_DEPENDENT):
                read(torch.empty(1))


def test_a_dispatch_mode_sees_the_attention_that_has_no_flop_count():
    seen = set()

    class Recording(private.TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.add(operation.overloadpacket)
            return operation(*args, **kwargs or {})

    x = torch.ones(1, 1, 4, 8, requires_grad=True)
    with Recording():
        torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
    assert set(private.SAME_FLOPS) <= seen
    assert set(private.SAME_FLOPS.values()) <= set(flop_registry)


def test_the_unmarked_view_shares_its_storage():
    x = torch.ones(4)
    assert private.UNMARKED_VIEW(x, [2, 2]).data_ptr() == x.data_ptr()


def test_a_scoped_library_takes_its_kernels_back():
    with torch.autocast("cpu"):
        with private.scoped_library("aten", "IMPL") as library:
            library.impl("exp", lambda x: x, "AutocastCPU")
            assert torch.zeros(1).exp() == 0
        assert torch.zeros(1).exp() == 1


def test_the_joint_graph_is_prepared_and_both_halves_are_compiled():
    joint, halves, x = [], [], torch.ones(2, requires_grad=True)
    body = private.split_as_inductor(lambda x: x.sin(), lambda graph, _: halves.append(graph) or graph, joint.append)
    body(x).sum().backward()
    assert (len(joint), len(halves)) == (1, 2)
    assert {node.meta.get("partitioner_tag") for node in joint[0].graph.nodes} >= {"is_backward"}
    torch.testing.assert_close(x.grad, x.cos())
