"""Estimates the tower's memory on each pipeline stage, and its step time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from .config import OPTIMIZER_STATES, DenseError
from .footprint import Footprint, SegmentFootprint, WeightFootprint
from .granularity import ModuleNode, is_within_module, list_module_paths
from .machine import DeviceRates
from .pipeline import build_schedule, list_chunk_segments, simulate_makespan
from .setup import TowerSetup

# Python's time in one FSDP unit's hooks in one pass, whatever its size: `benchmarks/dense_speed.py coalesce`.
UNIT_OVERHEAD_MS = 0.35


@dataclass(frozen=True)
class StageBudget:
    """Bytes on each rank of one stage."""

    parameters: int
    gradients: int
    optimizer: int
    activations: int  # or the scratch space between steps, if that is more
    buffers: int  # gathered parameters, and buffers of transfers between ranks
    host: int
    link_bytes: int  # to the host in a step, and the same amount to the device
    sent_bytes: int  # to other stages in a step

    @property
    def hbm(self) -> int:
        return self.parameters + self.gradients + self.optimizer + self.activations + self.buffers


@dataclass(frozen=True)
class DensePlan:
    """How the tower at `path` in the model runs, and what that costs. Pass it to `shard_tower`."""

    setup: TowerSetup
    path: str | None
    inputs: int
    units: tuple[str, ...]
    split_linears: dict[str, str]
    stages: tuple[StageBudget, ...]
    flops: float  # in a step, on the average rank
    step_ms: float

    @property
    def hbm(self) -> int:
        return max(stage.hbm for stage in self.stages)

    def get_budget(self, rank: int) -> StageBudget:
        return self.stages[self.setup.get_stage(rank)]


def estimate_dense_plan(
    setup: TowerSetup, tree: ModuleNode, footprint: Footprint, machine: DeviceRates, path: str | None
) -> DensePlan:
    config = setup.config
    unit_by_weight = _assign_fsdp_units(setup, tree, footprint.weights) if config.sharding.strategy == "fsdp" else {}
    stages = [
        _StageEstimator(setup, footprint, machine, unit_by_weight, stage_index)
        for stage_index in range(config.pipeline_stages)
    ]
    ms = {key: value for stage in stages for key, value in stage.estimate_pass_ms().items()}
    step_ms = simulate_makespan([stage.actions for stage in stages], lambda action: ms[action.chunk, action.backward])
    flops = sum(segment.forward_flops + segment.backward_flops for segment in footprint.segments)
    return DensePlan(
        setup=setup,
        path=path,
        inputs=len(footprint.inputs),
        units=tuple(dict.fromkeys(unit_by_weight.values())),
        split_linears=footprint.split_linears,
        stages=tuple(stage.get_budget() for stage in stages),
        flops=flops * setup.microbatches / config.pipeline_stages,
        step_ms=step_ms + max(stage.estimate_epilogue_ms() for stage in stages),
    )


def _assign_fsdp_units(setup: TowerSetup, tree: ModuleNode, weights: Sequence[WeightFootprint]) -> dict[str, str]:
    """Map each parameter to its FSDP unit: its module, or the outermost ancestor that must be gathered as one."""
    config = setup.config
    parameters = [weight for weight in weights if not weight.buffer]
    for name in (weight.name for weight in parameters if weight.rows == 0):
        raise DenseError(
            f"FSDP cannot shard the scalar {name}. Nearest valid: give it shape (1,), or sharding=replicated"
        )
    coalesced = tree.find_coalesced(config.module_granularity_threshold)
    if "" in coalesced:
        return {weight.name: "" for weight in parameters}
    # A unit inside a recomputed module would be fetched a third time, and one inside a compiled one splits its graph.
    unit_names = {*coalesced, *setup.checkpointed, *(setup.layers if config.remat.scanned else ())}
    unit_names |= {weight.scope for weight in parameters}
    unit_names -= {node.name for node in tree.walk() if node.container and node.kind != "Sequential"}
    for weight in parameters:
        ancestors = (ancestor for name in (weight.name, *weight.aliases) for ancestor in list_module_paths(name))
        unit_names -= {ancestor for ancestor in ancestors if not is_within_module(weight.scope, ancestor)}
    if config.scheduled and setup.stack:
        unit_names -= set(list_module_paths(setup.stack))
    return {
        weight.name: next((name for name in list_module_paths(weight.name) if name in unit_names), "")
        for weight in parameters
    }


def _compute_peak_bytes(segments: Sequence[SegmentFootprint]) -> int:
    peak_bytes = retained_bytes = 0
    for segment in segments:
        peak_bytes = max(peak_bytes, retained_bytes + segment.peak)
        retained_bytes = retained_bytes + segment.retained_bytes
    return peak_bytes


def _list_offloaded_sizes(segments: Sequence[SegmentFootprint]) -> list[int]:
    return [size for segment in segments for size in segment.offloaded]


class _StageEstimator:
    def __init__(
        self,
        setup: TowerSetup,
        footprint: Footprint,
        machine: DeviceRates,
        unit_by_weight: dict[str, str],
        stage_index: int,
    ) -> None:
        config = setup.config
        self.setup = setup
        self.config = config
        self.footprint = footprint
        self.machine = machine
        self.unit_by_weight = unit_by_weight
        self.chunks = dict(list(enumerate(list_chunk_segments(setup.layout)))[stage_index :: config.pipeline_stages])
        self.segments = {
            chunk: [footprint.segments[index] for index in segment_indices]
            for chunk, segment_indices in self.chunks.items()
        }
        self.actions = build_schedule(stage_index, config.pipeline_stages, config.virtual_stages, setup.microbatches)
        local_segments = {index for indices in self.chunks.values() for index in indices}
        self.weights = [weight for weight in footprint.weights if weight.segment in local_segments]
        self.shard_count = setup.data_parallel if unit_by_weight else 1
        self.tensor_parallel = config.sharding.tensor_parallel
        self.estimate_tensor_parallel_ms = partial(machine.estimate_collective_ms, ranks=self.tensor_parallel)
        self.estimate_data_parallel_ms = partial(
            machine.estimate_collective_ms, ranks=setup.data_parallel, stride=self.tensor_parallel
        )
        # Every transfer between stages is estimated as the slowest one.
        stride = max(setup.stage_ranks * (config.pipeline_stages - 1), 1)
        self.estimate_send_ms = partial(machine.estimate_collective_ms, "send", ranks=2, stride=stride)

    def _get_shard_bytes(self, weight: WeightFootprint) -> int:
        rows = weight.rows or weight.size or 1
        return weight.size if weight.buffer else -(-rows // self.shard_count) * (weight.size // rows)

    def _get_unit_sizes(self, weights: Sequence[WeightFootprint]) -> dict[str, int]:
        sizes: dict[str, int] = defaultdict(int)
        for weight in weights:
            if weight.name in self.unit_by_weight:
                sizes[self.unit_by_weight[weight.name]] += weight.size
        return sizes

    def _get_boundary_bytes(self, chunk: int) -> int:
        """The bytes that `chunk` passes to the next."""
        return self.footprint.boundary_bytes[chunk] if 0 <= chunk < len(self.footprint.boundary_bytes) else 0

    def _get_sent_bytes(self, chunk: int, backward: bool) -> int:
        setting = self.config.grad_partitioned if backward else self.config.pipe_partitioned
        return -(
            -self._get_boundary_bytes(chunk - backward)
            // (self.tensor_parallel if self.config.is_partitioned(setting) else 1)
        )

    def get_budget(self) -> StageBudget:
        trained = [self._get_shard_bytes(weight) for weight in self.weights if weight.trained]
        states = OPTIMIZER_STATES[self.config.optimizer]
        activations, host = self._estimate_activation_peaks()
        return StageBudget(
            parameters=sum(map(self._get_shard_bytes, self.weights)),
            gradients=sum(trained),
            optimizer=states * sum(trained),
            activations=max(activations, self._estimate_scratch_bytes(trained)),
            buffers=self._estimate_fsdp_buffer_bytes() + self._estimate_transfer_buffer_bytes(),
            host=host,
            link_bytes=self.setup.microbatches
            * sum(sum(_list_offloaded_sizes(segments)) for segments in self.segments.values()),
            sent_bytes=sum(self._get_sent_bytes(action.chunk, action.backward) for action in self.actions),
        )

    def _estimate_scratch_bytes(self, trained: list[int]) -> int:
        """Temporary bytes between steps, when no activations are live."""
        # DDP builds its buckets a second time. torch.optim takes square roots of all its state at once on a GPU, and
        # of one tensor at a time on a CPU.
        buckets = sum(trained) * (not self.unit_by_weight and not self.config.scheduled)
        roots = sum(trained) if self.machine.device == "cuda" else 3 * max(trained, default=0)
        return max(buckets, roots * (self.config.optimizer not in ("sgd", "momentum")))

    def _estimate_activation_peaks(self) -> tuple[int, int]:
        """Peak activation bytes on the device and on the host, over the schedule."""
        working_bytes = {}
        retained_bytes = {}
        host_bytes = {}
        for chunk, segments in self.segments.items():
            input_bytes = self._get_boundary_bytes(chunk - 1) + self._get_input_bytes(chunk)
            working_bytes[chunk] = input_bytes + _compute_peak_bytes(segments)
            # Of its output, a chunk keeps only what it sends.
            saved_bytes = sum(segment.retained_bytes for segment in segments) - self._get_boundary_bytes(chunk)
            retained_bytes[chunk] = max(input_bytes + saved_bytes, 0) + self._get_sent_bytes(chunk, backward=False)
            host_bytes[chunk] = sum(map(self._round_pinned_bytes, _list_offloaded_sizes(segments)))
        device = host = device_peak = host_peak = 0
        for backward, chunk, _ in self.actions:
            sign = -1 if backward else 1
            device_peak = max(device_peak, device - backward * retained_bytes[chunk] + working_bytes[chunk])
            device = device + sign * retained_bytes[chunk]
            host = host + sign * host_bytes[chunk]
            host_peak = max(host_peak, host)
        return device_peak, host_peak

    def _round_pinned_bytes(self, size: int) -> int:
        """torch rounds each block of pinned memory up to a power of two."""
        return 1 << (size - 1).bit_length() if size and self.machine.device == "cuda" else size

    def _get_input_bytes(self, chunk: int) -> int:
        """Bytes of the tower's inputs that `chunk` reads per microbatch."""
        size = sum(entry.size for entry in self.footprint.inputs if chunk in entry.chunks)
        return size * self.config.replica_ranks // self.setup.microbatches * self.config.scheduled

    def _estimate_fsdp_buffer_bytes(self) -> int:
        """FSDP keeps the root unit and its gradients unsharded. It also stores one unit, its gradients, their
        reduce-scatter buffer, and the prefetched unit.
        """
        sizes = self._get_unit_sizes(self.weights)
        root = sizes.pop("", 0)
        return 2 * root + max(root, 4 * max(sizes.values(), default=0))

    def _estimate_transfer_buffer_bytes(self) -> int:
        if not self.config.scheduled:
            return 0
        read = [entry for entry in self.footprint.inputs if self.chunks.keys() & set(entry.chunks)]
        joined = sum(entry.size * (1 + entry.differentiable) for entry in read) * self.config.replica_ranks
        return joined + max(self._get_sent_bytes(chunk, backward=True) for chunk in self.chunks)

    def estimate_pass_ms(self) -> dict[tuple[int, bool], float]:
        """Compute, FSDP's collectives and offloading overlap, so the slowest counts. The other exchanges block."""
        ms = {}
        ancestors = {ancestor for name in self.setup.checkpointed for ancestor in list_module_paths(name)}
        recomputed = {index for index, layer in enumerate(self.setup.layers, 1) if layer in ancestors}
        for chunk, segments in self.segments.items():
            local_segments = set(self.chunks[chunk])
            sizes = self._get_unit_sizes(
                [w for w in self.weights if w.segment in local_segments or self.unit_by_weight.get(w.name) == ""]
            )
            fetches = {size: self.estimate_data_parallel_ms("all_gather", size) for size in set(sizes.values())}
            blocking = {
                index: sum(self.estimate_tensor_parallel_ms("all_reduce", size) for size in segment.reductions)
                for index, segment in zip(self.chunks[chunk], segments)
            }
            link = sum(_list_offloaded_sizes(segments)) / self.machine.host_link
            for backward in False, True:
                compute = self.machine.estimate_compute_ms(segments, backward)
                # The backward pass fetches each unit again, and reduces gradients of the same size.
                fetching = sum(fetches[size] for size in sizes.values()) * (1 + backward)
                first_fetch = max(fetches.values(), default=0.0)
                overlapped = max(compute, fetching - first_fetch, link, len(sizes) * UNIT_OVERHEAD_MS)
                reducing = sum(time * (1 + (backward and index in recomputed)) for index, time in blocking.items())
                ms[chunk, backward] = overlapped + first_fetch + reducing + self._estimate_transfer_ms(chunk, backward)
        return ms

    def _estimate_transfer_ms(self, chunk: int, backward: bool) -> float:
        boundary_bytes = self._get_boundary_bytes(chunk - backward)
        sent = self._get_sent_bytes(chunk, backward)
        if not boundary_bytes:
            return 0.0
        gather = self.estimate_tensor_parallel_ms("all_gather", boundary_bytes) if sent < boundary_bytes else 0.0
        return self.estimate_send_ms(sent) + gather

    def estimate_epilogue_ms(self) -> float:
        """Time to gather the inputs, scatter their gradients, and all-reduce a replicated tower's gradients."""
        config = self.config
        ms = 0.0
        if config.replica_ranks > 1:
            inputs = sum(entry.size * (1 + entry.differentiable) for entry in self.footprint.inputs if entry.chunks)
            ms += self.estimate_send_ms(inputs * config.replica_ranks)
        if not self.unit_by_weight:
            reduce = self.estimate_data_parallel_ms("all_reduce", sum(w.size for w in self.weights if w.trained))
            backward = self.machine.estimate_compute_ms(self.footprint.segments, backward=True)
            # DDP reduces while the backward pass runs.
            ms += reduce if config.scheduled else max(reduce - backward, 0.0)
        return ms
