"""What FBGEMM and TorchRec can run, and what the user's constraints allow."""

from functools import cache

from ..inputs.cluster import Cluster
from ..inputs.sharder_support import SharderCapabilities
from ..inputs.tables import CollectionKind, Table
from ..inputs.tbe import OPTIMIZERS, SERVED_WIDTHS, UNUSABLE_OPTIMIZERS
from ..inputs.zch import MAX_MCH_SHARDS
from .compute_kernels import ADAPTIVE, CACHED, INFERENCE_KERNELS, ComputeKernel, get_kernel
from .registry import BASELINE, SCHEMES
from .row_exchange import ROW_EXCHANGE
from .row_wise import ROW_WISE
from .scheme import ONLY_IF_NAMED, Scheme
from .training import TrainingChange

VECTOR_WIDTH = 4  # FBGEMM's kernels move four elements at a time
MAX_CUDA_WIDTH = 2048  # max_embedding_dim in FBGEMM's code generator
SERVED_TYPES = ("table_wise", "row_wise", "column_wise")  # by TorchRec's inference sharders

Option = tuple[Scheme, ComputeKernel]


def list_supported_options(table: Table) -> tuple[Option, ...]:
    options = table.support.options
    abilities = table.support.capabilities
    return list_default_options(table) if options is None else _add_adaptive_cache(_resolve_options(options), abilities)


def list_default_options(table: Table) -> tuple[Option, ...]:
    """What sharders with its abilities offer on a GPU. `obstacle` rules out the rest on a CPU."""
    if table.inference:
        # Splitting needs a scale and bias to keep apart from the weights.
        names = SERVED_TYPES if table.dtype.startswith("int") else (BASELINE.name,)
        return _resolve_options(tuple((name, kernel.name) for name in names for kernel in INFERENCE_KERNELS))
    abilities = table.support.capabilities
    return _add_adaptive_cache(_list_training_options(table.collection_kind, abilities.exchanges_rows), abilities)


def _add_adaptive_cache(options: tuple[Option, ...], abilities: SharderCapabilities) -> tuple[Option, ...]:
    """The runtime runs it wherever it runs FBGEMM's cache. No sharder lists it, as TorchRec's planner would fail."""
    others = tuple(option for option in options if option[1] is not ADAPTIVE)
    return others + tuple(
        (scheme, ADAPTIVE) for scheme, kernel in others if kernel is CACHED and abilities.uses_runtime
    )


@cache
def _list_training_options(kind: CollectionKind, exchanges_rows: bool) -> tuple[Option, ...]:
    schemes = [scheme for scheme in SCHEMES.values() if kind in scheme.traits.collections]
    schemes = [scheme for scheme in schemes if exchanges_rows or not scheme.traits.sends_rows]
    return tuple((scheme, kernel) for scheme in schemes for kernel in scheme.traits.kernels)


@cache
def _resolve_options(options: tuple[tuple[str, str], ...]) -> tuple[Option, ...]:
    """A sharding type with no scheme cannot be priced, so it is not planned."""
    pairs = sorted(options)
    return tuple(
        (scheme, get_kernel(kernel)) for scheme in SCHEMES.values() for name, kernel in pairs if name == scheme.name
    )


def list_allowed_options(table: Table) -> list[Option]:
    """What its sharder offers and its constraints allow."""
    return [option for option in list_supported_options(table) if not _get_constraint_error(table, *option)]


def list_better_schemes(table: Table, scheme: Scheme) -> list[Scheme]:
    """Row-wise and row exchange both request a sequence's distinct rows. Only the latter balances sorted ids."""
    return [ROW_EXCHANGE] if scheme is ROW_WISE and table.is_sequence and not table.zch else []


def list_training_changes(table: Table, scheme: Scheme, blocks: int, device: str) -> tuple[TrainingChange, ...]:
    return tuple(scheme.list_training_changes(table, blocks, device)) if table.is_trained else ()


def get_unsupported_reason(table: Table, scheme: Scheme, kernel: ComputeKernel, cluster: Cluster) -> str | None:
    """Why the table may not take this option, or None if it may."""
    if table.is_sequence and "sequences" not in scheme.traits.collections:
        return f"TorchRec has no {scheme.name} sharding for sequence tables"
    if scheme.traits.sends_rows and kernel not in scheme.traits.kernels and not kernel.is_adaptive:
        return f"it does not run on the {kernel.name} kernel"
    return (
        _get_constraint_error(table, scheme, kernel)
        or dict(table.support.excluded_types).get(scheme.name)
        or dict(table.support.excluded_types).get(kernel.name)
        or _get_kernel_error(table, kernel, cluster)
        or (_get_inference_error(table, scheme, cluster) if table.inference else None)
        or scheme.get_unsupported_reason(table, cluster)
        or (None if scheme.traits.splits_columns else get_width_error(table, table.dim, kernel, cluster))
        or (_get_zch_error(table, scheme, kernel, cluster) if table.zch else None)
    )


def get_width_error(table: Table, width: int, kernel: ComputeKernel, cluster: Cluster) -> str | None:
    on_cuda = cluster.device == "cuda"
    if not kernel.modelled or (kernel.dense and not on_cuda):
        return None
    multiple = SERVED_WIDTHS.get(table.dtype, 1) if kernel.for_inference else VECTOR_WIDTH
    if width % multiple:
        return f"FBGEMM needs a width that is a multiple of {multiple}, not {width}"
    if on_cuda and width > MAX_CUDA_WIDTH:
        return f"FBGEMM's CUDA kernels take at most {MAX_CUDA_WIDTH} columns, not {width}"
    if width < min(table.constraints.min_partition or 0, table.dim):
        return f"width {width} is under its min_partition"
    return None


def _get_constraint_error(table: Table, scheme: Scheme, kernel: ComputeKernel) -> str | None:
    types = table.constraints.sharding_types
    kernels = table.constraints.compute_kernels
    if types and scheme.name not in types:
        return "its sharding_types exclude it"
    if kernels and kernel.name not in kernels:
        return "its compute_kernels exclude it"
    return ONLY_IF_NAMED if kernel.opt_in and not kernels else None


def _get_kernel_error(table: Table, kernel: ComputeKernel, cluster: Cluster) -> str | None:
    settings = table.settings
    on_cuda = cluster.device == "cuda"
    if kernel.needs_ssd and not (on_cuda and any(cluster.ssd_budget)):
        return f"{kernel.name} needs a GPU and an SSD"
    if kernel.for_inference != table.inference:
        return f"the {kernel.name} kernel is only for {'quantized collections' if kernel.for_inference else 'training'}"
    if not kernel.modelled:
        return None
    if kernel.offloads and not on_cuda:
        return "UVM kernels need a GPU"
    if kernel.is_adaptive and settings.enforce_hbm:
        return f"{kernel.name} keeps its table in host memory, so it cannot take enforce_hbm=True"
    if table.inference:
        return None if table.dtype in SERVED_WIDTHS else f"FBGEMM cannot serve {table.dtype} weights"
    if table.deduplicated and not on_cuda and not table.support.capabilities.uses_runtime:
        return "use_index_dedup needs CUDA"
    if table.dtype not in ("fp32", "fp16") and not (table.dtype == "nfp8" and on_cuda and not kernel.dense):
        return f"FBGEMM cannot train {table.dtype} weights on {cluster.device}"
    if settings.output_dtype not in ("fp32", "fp16", "bf16"):
        return f"FBGEMM cannot train through {settings.output_dtype} outputs"
    if settings.output_dtype == "bf16" and not on_cuda:
        return "FBGEMM's CPU kernels have no bf16 output"
    # A replica would run without the settings that FBGEMM refuses, and so hide the mistake.
    if kernel.dense and all(allowed_kernel.dense for _, allowed_kernel in list_allowed_options(table)):
        return None
    optimizer = OPTIMIZERS.get(settings.optimizer)
    if optimizer is None or not (on_cuda or optimizer.runs_on_cpu):
        return f"FBGEMM has no {settings.optimizer} optimizer on {cluster.device}"
    if settings.optimizer in UNUSABLE_OPTIMIZERS:
        return UNUSABLE_OPTIMIZERS[settings.optimizer]
    if on_cuda and table.needs_variable_batch_kernel and not optimizer.takes_variable_batches:
        return f"FBGEMM's {settings.optimizer} takes no batch_sizes per feature; default_sharders() work around that"
    if settings.prefetch_pipeline and settings.cache_algorithm != "lru":
        return f"prefetch_pipeline needs the lru cache algorithm, not {settings.cache_algorithm}"
    if on_cuda and settings.cache_precision not in (None, "fp32", "fp16", "nfp8"):
        return f"FBGEMM has no {settings.cache_precision} cache"
    return settings.rejected


def _get_inference_error(table: Table, scheme: Scheme, cluster: Cluster) -> str | None:
    on_cpu = cluster.device == "cpu"
    if scheme.name not in SERVED_TYPES or (on_cpu and table.is_sequence and scheme.traits.splits_columns):
        return f"TorchRec's inference sharders do not run it on {cluster.device}"
    if table.pooling_mode == "mean" and scheme.traits.divides_means_late:
        return "TorchRec's inference sharders would add up the row shards' means"
    return None


def _get_zch_error(table: Table, scheme: Scheme, kernel: ComputeKernel, cluster: Cluster) -> str | None:
    assert table.zch
    if "zch" not in scheme.traits.collections or kernel.dense:
        return f"ZCH does not run {scheme.name} on the {kernel.name} kernel"
    on_cpu = cluster.device == "cpu"
    parts = scheme.count_row_shards(cluster)
    if table.zch.is_hashed:
        return "HashZch has no CPU training kernel; plan it in eval mode" if on_cpu and table.zch.training else None
    if parts > MAX_MCH_SHARDS:
        return f"MCH allows at most {MAX_MCH_SHARDS:,} shards, not {parts:,}"
    if scheme.split_rows(table, parts)[-1] < 2:
        return f"{table.rows} slots leave one of {parts} shards with nothing but its slot for misses"
    needs_reset = on_cpu and table.zch.training and table.settings.optimizer == "exact_row_wise_adagrad"
    if needs_reset and not table.zch.runtime.resets_row_wise_adagrad_on_cpu:
        return "this sharder crashes on CPU when it evicts under row-wise Adagrad"
    return None
