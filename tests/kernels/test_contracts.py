"""How the private names in kernels/private.py behave. tests/sharders/test_contracts.py lists them all."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torchrec import KeyedJaggedTensor

from shardwright.kernels import private
from shardwright.kernels.batches import clone_batch, with_ids


def test_a_renamed_attribute_or_method_is_an_error():
    with pytest.raises(AttributeError, match="_old"):
        private.overwrite(SimpleNamespace(_new=1), _old=2)
    with pytest.raises(AttributeError, match="_renamed"):

        class Subclass(nn.Module):
            @private.overrides(nn.Module)
            def _renamed(self): ...


@pytest.mark.parametrize("init", [nn.init.xavier_uniform_, nn.init.kaiming_normal_])
def test_initializers_scale_rows_as_for_the_whole_table(init):
    whole = init(torch.empty(400, 16), generator=torch.Generator().manual_seed(0))
    with private.initializers_scaled_for(400, 16):
        rows = init(torch.empty(4, 16), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(rows, whole[:4])


def test_an_initializer_that_finds_its_scale_another_way_is_an_error(monkeypatch):
    monkeypatch.setattr(nn.init, "xavier_uniform_", nn.init.uniform_)
    with pytest.raises(RuntimeError, match="does not call"):
        private._fan_function.__wrapped__()


def test_writes_are_counted_unless_they_go_through_data():
    tensor = torch.zeros(1)
    tensor.data.add_(1)
    assert (tensor.item(), private.write_count(tensor)) == (1, 0)
    tensor.detach().copy_(torch.ones(1))
    assert private.write_count(tensor) == 1


def test_a_hook_can_tell_whether_backward_keeps_the_graph():
    seen, loss = [], torch.ones((), requires_grad=True) * 2
    loss.grad_fn.register_hook(lambda *_: seen.append(private.backward_keeps_graph()))
    loss.backward(retain_graph=True)
    loss.backward()
    assert seen == [True, False]


def test_a_changed_batch_remembers_nothing_stale_and_leaves_the_original():
    batch = KeyedJaggedTensor(["a", "b"], torch.arange(3), torch.ones(3), torch.tensor([1, 2]))
    batch.to_dict()
    changed = with_ids(batch, torch.arange(3) + 5).to_dict()["b"]
    assert (changed.values().tolist(), changed.weights().tolist()) == ([6, 7], [1, 1])
    for tensor in clone_batch(batch).dist_tensors():
        tensor.zero_()
    assert [tensor.tolist() for tensor in batch.dist_tensors()] == [[1, 2], [0, 1, 2], [1, 1, 1]]
