"""Modules with tables that no sharder takes. Every rank holds them whole."""

from collections.abc import Collection
from dataclasses import replace

from torch import nn
from torchrec.modules.embedding_modules import EmbeddingBagCollectionInterface, EmbeddingCollectionInterface

from ..common.errors import InfeasiblePlanError
from ..common.formatting import format_bytes, format_truncated_list
from ..inputs.cluster import Cluster

_TABLE_MODULE_TYPES = (EmbeddingBagCollectionInterface, EmbeddingCollectionInterface, nn.Embedding, nn.EmbeddingBag)


def find_unsharded_tables(module: nn.Module, sharded: Collection[nn.Module]) -> dict[str, nn.Module]:
    """The outermost such modules, by path."""
    seen = {id(inner) for sharded_module in sharded for inner in sharded_module.modules()}
    unsharded = {}
    for path, child in module.named_modules():
        if id(child) not in seen and isinstance(child, _TABLE_MODULE_TYPES):
            unsharded[path] = child
            seen |= set(map(id, child.modules()))
    return unsharded


def describe_unsharded_tables(table_modules: dict[str, nn.Module]) -> str | None:
    if not table_modules:
        return None
    names = format_truncated_list(
        f"{path or 'the model'} ({type(table_module).__name__})" for path, table_module in table_modules.items()
    )
    size = sum(
        tensor.nbytes for table_module in table_modules.values() for tensor in table_module.state_dict().values()
    )
    return f"No sharder takes {names}, so every rank holds these tables whole: {format_bytes(size)} of weights."


def subtract_buffers(cluster: Cluster, table_modules: dict[str, nn.Module]) -> Cluster:
    """Parameters are set aside with the dense ones. Quantised weights are buffers, which that leaves out."""
    size = sum(
        sum(tensor.nbytes for tensor in table_module.state_dict().values())
        for table_module in table_modules.values()
        if next(table_module.parameters(), None) is None
    )
    if cluster.device == "cpu":
        remaining = tuple(budget - size for budget in cluster.host_budget)
    else:
        remaining = tuple(budget - size for budget in cluster.hbm_budget)
    if min(remaining) < 0:
        raise InfeasiblePlanError(
            f"{describe_unsharded_tables(table_modules)} That is {format_bytes(-min(remaining))} too much.", proved=True
        )
    return (
        replace(cluster, host_budget=remaining) if cluster.device == "cpu" else replace(cluster, hbm_budget=remaining)
    )
