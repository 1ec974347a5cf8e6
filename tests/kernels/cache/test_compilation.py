import torch

from shardwright.kernels.cache.slot_map import TierPair
from tests.kernels.triton_compilation import compile_variants, record_variants, run_without_interpreter


def launch_step(row_count, slot_count, index_count, device="cpu"):
    from shardwright.kernels.cache.slot_map_cuda import TritonSlotMap

    slot_map = TritonSlotMap(row_count, slot_count, torch.device(device))
    rows = torch.zeros(index_count + 1, dtype=slot_map.row_of_slot.dtype, device=device)[index_count % 2 :]
    tiers = [TierPair(*torch.zeros(2, 4, width, dtype=torch.int32)) for width in (1, 128)]
    admission = slot_map.select_victims(rows, index_count % 2, index_count, index_count % 2)
    slot_map.copy_rows(tiers, admission.evict_rows, admission.evict_count, to_host=True)
    slot_map.install_rows(admission)
    slot_map.copy_rows(tiers, rows, None, to_host=False)
    slot_map.translate_rows(rows, rows.int())


def test_triton_kernels_compile_once_for_all_sizes():
    run_without_interpreter(__name__)


if __name__ == "__main__":
    with record_variants() as variants:
        launch_step(1000, 100, 7)
        variant_count = len(variants)
        for sizes in ((1, 1, 0), (4096, 1024, 15), (2**20, 33, 2048)):
            launch_step(*sizes)
        assert len(variants) == variant_count, variants
        launch_step(2**32, 1024, 7, "meta")  # Rows are then 64-bit.
    assert len(compile_variants(variants)) == 2 * len(variants)
