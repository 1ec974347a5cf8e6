"""Edge-case models and their batches, generated from a seed as plain data that does not depend on the world size."""

from dataclasses import dataclass
from random import Random

import numpy as np

COLLECTION_KINDS = ("bags", "sequences", "processed", "zch_bags", "zch_sequences")
MAX_BAG_LENGTH = 5
LEARNING_RATE_DECAY = 0.75
EPS = 0.1  # Large enough that Adagrad's update depends on the gradient's scale and does not amplify rounding errors.


@dataclass(frozen=True)
class Optimizer:
    """The defaults are FBGEMM's, which apply to a table without an optimizer."""

    name: str = "sgd"  # or adagrad, rowwise_adagrad; on a GPU also adam
    learning_rate: float = 0.01
    weight_decay: float = 0.0


@dataclass(frozen=True)
class Table:
    name: str
    row_count: int  # Of a ZCH table, the number of distinct ids.
    embedding_dim: int
    features: tuple[str, ...]
    dtype: str = "fp32"
    pooling: str = "sum"
    init: str = "default"  # or kaiming, or ramp: every row is `create_ramp(embedding_dim)`
    frozen: bool = False
    table_optimizer: Optimizer | None = None  # through apply_optimizer_in_backward
    pooling_factor: float = 1.0  # the planner's constraint in the "tuned" layout


@dataclass(frozen=True)
class Collection:
    tables: tuple[Table, ...]
    kind: str = "bags"
    weighted: bool = False
    variable_batch: bool = False

    @property
    def pooled(self):
        return not self.kind.endswith("sequences")

    @property
    def zch(self):
        return self.kind.startswith("zch")

    @property
    def features(self):
        return list(dict.fromkeys(feature for table in self.tables for feature in table.features))

    @property
    def outputs(self):
        """{key: (table, feature)}, named and ordered as by TorchRec's unsharded collections."""
        pairs = [(table, feature) for table in self.tables for feature in table.features]
        feature_names = [feature for _, feature in pairs]
        return {f"{f}@{table.name}" if feature_names.count(f) > 1 else f: (table, f) for table, f in pairs}


@dataclass(frozen=True)
class Case:
    seed: int
    collections: tuple[Collection, ...]
    fused_optimizer: Optimizer | None = None  # through fused_params
    steps: tuple[str, ...] = ("train", "train", "evaluate")  # or twice: two forward passes, then one backward
    split: str = "even"  # or uneven, or idle: some ranks have no samples
    sample_count: int = 12
    id_dtype: str = "int64"
    out_of_range: bool = False
    shuffled_keys: bool = False
    ranks_share_seed: bool = True
    planned_batch_size: int = 512
    # A key of `sharded.SCHEDULERS`. It multiplies each rate by `LEARNING_RATE_DECAY` per update.
    scheduler: str | None = None
    resume_step: int | None = None  # Before this step, a new job loads a checkpoint, under `resume_layout`.
    resume_layout: str = "default"
    optimizer_in_backward: bool = True

    @property
    def tables(self):
        return [table for collection in self.collections for table in collection.tables]

    def get_optimizer(self, table):
        return table.table_optimizer or self.fused_optimizer or Optimizer()


@dataclass(frozen=True)
class Feature:
    """Sample i has the bag `bags[bag_indices[i]]`. A variable batch sends each bag once."""

    bags: list[list[int]]
    bag_indices: list[int]
    weights: np.ndarray  # [bag, position]

    def get_entries(self, bag_indices):
        """The bag, position and id of each id in these bags."""
        entries = [(bag, position, id_) for bag in bag_indices for position, id_ in enumerate(self.bags[bag])]
        return np.array(entries, np.int64).reshape(-1, 3).T.copy()

    def get_lengths(self, bag_indices):
        return [len(self.bags[bag]) for bag in bag_indices]


@dataclass(frozen=True)
class Batch:
    """A global batch. The loss is the sum of each output times its entry in `gradients`."""

    features: dict[str, Feature]
    gradients: dict[str, np.ndarray]


def create_ramp(embedding_dim):
    return np.arange(embedding_dim, dtype=np.float32) / 64 - 0.25


def create_position_weights(feature):
    return np.float32(Random(feature).choices([0.5, 0.75, 1.25, 1.5], k=MAX_BAG_LENGTH))


def generate_case(seed):
    random = Random(seed)
    optimizer_source = random.choice(["nothing", "fused_params", "fused_params", "each table", "both"])
    table_count = random.randint(1, 6)
    ends = sorted({table_count, *random.choices(range(1, table_count + 1), k=random.choice([0, 0, 1, 2]))})
    fused_optimizer = _generate_optimizer(random) if optimizer_source in ("fused_params", "both") else None
    collections = tuple(_generate_collection(random, range(*span), optimizer_source) for span in zip([0, *ends], ends))
    # TorchRec cannot return a sequence or a variable batch to a rank with no samples.
    split = random.choice(["even", "even", "uneven", "idle"])
    return Case(
        seed,
        collections,
        fused_optimizer=fused_optimizer,
        steps=("train", *random.sample(["train", "evaluate", random.choice(["train", "train", "twice"])], 3)),
        split=split,
        sample_count=random.choice([12, 24]) if split == "even" else random.randint(1 if split == "idle" else 5, 20),
        id_dtype=random.choice(["int64", "int64", "int32"]),
        out_of_range=random.random() < 0.1,
        shuffled_keys=random.random() < 0.5,
        ranks_share_seed=random.random() < 0.5,
        planned_batch_size=random.choice([1, 64, 4096, 65536]),
        scheduler=random.choice([None, "exponential", "lambda"]),
        resume_step=random.choice([None, None, None, 1, 2, 3]),
        resume_layout=random.choice(["default", "table_wise", "row_wise", "row_exchange"]),
        optimizer_in_backward=random.random() < 0.6,
    )


def _generate_optimizer(random, rates=(0.05, 0.125)):
    return Optimizer(random.choice(["sgd", "adagrad", "rowwise_adagrad"]), random.choice(rates))


def _generate_collection(random, table_indices, optimizer_source):
    (kind,) = random.choices(COLLECTION_KINDS, [5, 2, 1, 1, 1])
    zch, embedding_dims = kind.startswith("zch"), [4, 8, 12, 24, 32, 96]
    if kind.endswith("sequences"):
        embedding_dims = [random.choice(embedding_dims)]
    weighted = kind == "processed" or (kind.endswith("bags") and random.random() < 0.3)
    tables = []
    for table_index in table_indices:
        features = [f"f{table_index}{letter}" for letter in "abc"[: random.choice([1, 1, 2, 3])]]
        if tables and not zch and random.random() < 0.3:
            features.insert(random.randint(0, len(features)), random.choice(random.choice(tables).features))
        has_table_optimizer = optimizer_source == "each table" or (optimizer_source == "both" and random.random() < 0.5)
        is_large = not zch and random.random() < 0.2
        table = Table(
            f"t{table_index}",
            row_count=random.choice([2500, 5003] if is_large else [1, 2, 3, 4, 5, 6, 9, 17, 40]),
            embedding_dim=random.choice(embedding_dims),
            features=tuple(features),
            dtype=random.choice(["fp32", "fp32", "fp32", "fp16"]),
            pooling=random.choice(["sum", "mean"]) if kind.endswith("bags") and not weighted else "sum",
            # An id's slot depends on the plan, so all rows of a ZCH table have equal initial values.
            init="ramp" if zch else random.choice(["default", "default", "default", "kaiming", "ramp"]),
            frozen=random.random() < 0.08,
            table_optimizer=_generate_optimizer(random, (0.0, 0.05, 0.05, 0.125, 0.125))
            if has_table_optimizer
            else None,
            pooling_factor=random.choice([0.1, 1.0, 20.0, 200.0]),
        )
        tables.append(table)
    return Collection(tuple(tables), kind, weighted, variable_batch=kind != "processed" and random.random() < 0.35)


def generate_batches(case):
    """Each step's global batches."""
    random = np.random.default_rng(case.seed)
    return [[_generate_batch(case, random) for _ in range(2 if step == "twice" else 1)] for step in case.steps]


def _generate_batch(case, random):
    features, gradients = {}, {}
    is_empty = random.random() < 0.08
    for collection in case.collections:
        for name in collection.features:
            row_counts = [table.row_count for table in collection.tables if name in table.features]
            # Few, so that they repeat in large tables too.
            ids = random.integers(min(row_counts), size=2 * case.sample_count)
            ids[0] = min(row_counts) - 1
            if case.out_of_range and not collection.zch:
                ids[1::4] = random.choice([-2, *row_counts, 3 * max(row_counts) + 1], len(ids[1::4]))
            max_length = 0 if is_empty else random.choice([0, 1, MAX_BAG_LENGTH], p=[0.05, 0.2, 0.75])
            bag_count = random.integers(1, case.sample_count + 1) if collection.variable_batch else case.sample_count
            bags = [random.choice(ids, length).tolist() for length in random.integers(max_length + 1, size=bag_count)]
            bag_indices = (random.permutation(case.sample_count) % bag_count).tolist()
            features[name] = Feature(
                bags, bag_indices, np.float32(random.integers(-4, 9, (bag_count, MAX_BAG_LENGTH)) / 4)
            )
        for key, (table, name) in collection.outputs.items():
            output_row_count = (
                case.sample_count if collection.pooled else sum(features[name].get_lengths(features[name].bag_indices))
            )
            gradients[key] = np.float32(random.integers(-8, 9, (output_row_count, table.embedding_dim)) / 8)
    return Batch(features, gradients)


def get_sample_boundaries(case, world_size, batch_index):
    """Rank r gets the samples from `boundaries[r]` up to `boundaries[r + 1]`."""
    random = Random(f"{case.seed} {batch_index}")
    if case.split == "even":
        inner_boundaries = [case.sample_count * rank // world_size for rank in range(1, world_size)]
    elif case.split == "uneven":
        inner_boundaries = random.sample(range(1, case.sample_count), world_size - 1)
    else:
        inner_boundaries = random.choices(
            [0, case.sample_count, *random.choices(range(case.sample_count), k=3)], k=world_size - 1
        )
    return [0, *sorted(inner_boundaries), case.sample_count]
