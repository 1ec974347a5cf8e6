"""The options resolved for one tower and one cluster, as `shard_tower` needs them."""

from dataclasses import dataclass

from ..common.errors import suggest_name
from .config import AUTO, DenseConfig, DenseError
from .granularity import ModuleNode
from .pipeline import pipeline_layout, resolve_microbatch_count


@dataclass(frozen=True)
class TowerSetup:
    """Module names are relative to the tower, whose name is the empty string."""

    config: DenseConfig
    world_size: int
    batch_size: int
    microbatches: int
    stack: str | None
    layers: tuple[str, ...]
    layout: list[list[list[int]]]
    checkpointed: tuple[str, ...]

    @property
    def data_parallel(self) -> int:
        return self.world_size // self.config.replica_ranks

    @property
    def stage_ranks(self) -> int:
        return self.world_size // self.config.pipeline_stages

    @property
    def microbatch_size(self) -> int:
        """A tower replica processes the concatenated local batches of all its ranks."""
        return self.batch_size * self.config.replica_ranks // self.microbatches

    def get_stage(self, rank: int) -> int:
        """Ranks count through tensor-parallel peers first, then copies of the tower, then stages."""
        return rank // self.stage_ranks


def resolve_setup(config: DenseConfig, tree: ModuleNode, world_size: int, batch_size: int) -> TowerSetup:
    """Resolve "auto" and refuse what this tower or cluster cannot run."""
    microbatches = resolve_microbatch_count(config, world_size, batch_size)
    stack = _find_layer_stack(config, tree)
    layers = stack.children if stack else ()
    if config.remat.scanned:
        _check_scan(config, layers)
    pipelined = config.pipeline_stages > 1
    layout: list[list[list[int]]] = [[[]]]
    if layers:
        layout = pipeline_layout(
            len(layers),
            config.pipeline_stages,
            virtual_stages=config.virtual_stages,
            account_for_embedding_in_pipeline_split=pipelined and config.account_for_embedding_in_pipeline_split,
            account_for_loss_in_pipeline_split=pipelined and config.account_for_loss_in_pipeline_split,
        )
    names = tuple(layer.name for layer in layers)
    checkpointed = _select_checkpointed(config, tree, names)
    path = stack.name if stack else None
    return TowerSetup(config, world_size, batch_size, microbatches, path, names, layout, checkpointed)


def _find_layer_stack(config: DenseConfig, tree: ModuleNode) -> ModuleNode | None:
    lists = {
        node.name: node
        for node in tree.walk()
        if node.children and node.container and node.kind not in ("ModuleDict", "ParameterDict", "ParameterList")
    }
    path = config.layers if config.remat.scan_layers in (None, AUTO) else config.remat.scan_layers
    if path is not None:
        if path not in lists:
            raise DenseError(f"the tower has no ModuleList or Sequential {path!r}. {suggest_name(path, lists)}")
        return lists[path]
    uniform = [node for node in lists.values() if len({child.kind for child in node.children}) == 1]
    stack = max(uniform or lists.values(), key=lambda node: node.total_elements, default=None)
    remat = config.remat
    if stack is None and (config.replica_ranks > 1 or remat.scanned or AUTO in remat.activation_checkpoint_layers):
        raise DenseError(
            "scan, pipelines, tensor parallelism and checkpointing 'auto' need the tower's layers in a ModuleList or "
            f"Sequential, and {tree.kind} has none; without one, name classes in activation_checkpoint_layers"
        )
    return stack


def _check_scan(config: DenseConfig, layers: tuple[ModuleNode, ...]) -> None:
    first = layers[0]
    for layer in layers:
        if (layer.kind, layer.total_elements) != (first.kind, first.total_elements):
            raise DenseError(
                f"scan needs identical layers, but {first.name} is a {first.kind} of {first.total_elements} parameters "
                f"and {layer.name} a {layer.kind} of {layer.total_elements}. Nearest valid: remat=checkpoint"
            )
    for kind in config.remat.activation_checkpoint_layers:
        if kind not in (AUTO, first.kind):
            raise DenseError(
                f"with scan, only the scanned layer can be checkpointed, and {kind!r} is not it. "
                f"Nearest valid: activation_checkpoint_layers=[{first.kind!r}]"
            )


def _select_checkpointed(config: DenseConfig, tree: ModuleNode, layers: tuple[str, ...]) -> tuple[str, ...]:
    """The outermost modules of the named classes: one nested in another would be recomputed twice."""
    kinds = config.remat.activation_checkpoint_layers
    class_names = {node.kind for node in tree.walk() if node.name and node.kind not in ("ModuleList", "ModuleDict")}
    for kind in kinds:
        if kind != AUTO and kind not in class_names:
            raise DenseError(
                f"activation_checkpoint_layers: the tower holds no module of class {kind!r}. "
                f"{suggest_name(kind, class_names)}"
            )
    if kinds and config.remat.scanned:
        return layers
    stacked = set(layers if AUTO in kinds else ())

    def find_outermost(node: ModuleNode) -> list[str]:
        if node.name in stacked or (node.name and node.kind in kinds and node.name != stack):
            return [node.name]
        return [name for child in node.children for name in find_outermost(child)]

    stack = layers[0].rpartition(".")[0] if layers else None
    return tuple(find_outermost(tree)[:: config.remat.checkpoint_every])
