"""Private names that only checkpoints use."""

from operator import attrgetter, itemgetter

from torch import serialization
from torch.distributed.checkpoint import filesystem, metadata

StorageInfo = filesystem._StorageInfo  # A record's file and byte range, in `Metadata.storage_data`.
METADATA_GLOBALS = StorageInfo, metadata._MEM_FORMAT_ENCODING, serialization._get_layout  # Pickled in `.metadata`.

ZCH_EMBEDDINGS = "_embedding_module"  # In the state-dict key of a ZCH table's weights.
ZCH_IDS, ZCH_ROWS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"  # The last parts of their state-dict keys.

wrapped_optimizer = attrgetter("_optimizer")  # Of TorchRec's `OptimizerWrapper`.
get_warmup_parameter = attrgetter("_warmup_param")  # The key of a `WarmupOptimizer`'s iteration in its `state`.
get_save_param_groups = itemgetter("_save_param_groups")  # From a `KeyedOptimizer`'s `defaults`.
