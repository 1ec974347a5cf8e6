import torch

from shardwright.kernels.pooling.ops import ReplyMap
from shardwright.kernels.routing.routes import STATUS_COUNT
from tests.kernels.triton_compilation import compile_variants, record_variants, run_without_interpreter

from .cases import draw_case


def launch_step(**options):
    from shardwright.kernels.pooling.ops_cuda import CudaPoolingOps
    from shardwright.kernels.routing.ops_cuda import CudaRoutingOps

    case = draw_case(5, "cpu", **options)
    table, entry_count = case.table, case.inputs.entry_count
    CudaRoutingOps().translate_ids(table, case.inputs, torch.zeros(STATUS_COUNT, dtype=torch.int32))
    requests = CudaRoutingOps().build_requests(table, case.inputs, case.create_header())
    weights = torch.zeros(entry_count) if table.is_pooled else None
    arrays = requests.bag_offsets, requests.entry_addresses, requests.sorted_entries, weights
    reply_map = ReplyMap(*arrays, case.inputs.batch_size, entry_count, entry_count, 4 * entry_count)
    replies, matrices = torch.zeros(4 * entry_count), [torch.zeros(1, width) for width in case.layout.widths]
    CudaPoolingOps().assemble_outputs(table, case.layout, reply_map, replies, matrices)
    CudaPoolingOps().sum_gradients(table, case.layout, reply_map, matrices, 1.0)
    if table.is_pooled:
        CudaPoolingOps().compute_weight_gradients(table, case.layout, reply_map, replies, matrices)


def compile_kernels():
    with record_variants() as variants:
        launch_step()
        variant_count = len(variants)
        for batch_size in (1, 16, 100):
            launch_step(batch_size=batch_size)
        assert len(variants) == variant_count
        launch_step(is_pooled=False, has_raw_ids=True)
    for name, ptx in compile_variants(variants):
        if name in ("_pool_bags_kernel", "_gather_entries_kernel", "_sum_chunks_kernel"):
            assert "ld.global.v4" in ptx and "st.global.v4" in ptx, f"{name} is not vectorized."


def test_triton_kernels_compile_once_for_all_batch_sizes():
    run_without_interpreter(__name__)


if __name__ == "__main__":
    compile_kernels()
