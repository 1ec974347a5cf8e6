"""Compares the ranks' records with the reference. Each check yields (cause, detail) for each mismatch."""

import hashlib

import numpy as np
import torch

from . import reference
from .cases import create_ramp, generate_batches
from .models import compute_raw_ids

# As a fraction of the largest expected value, or of 1. That of fp16 is two units in the last place.
TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3}


def find_problems(trial, records):
    case = trial.case
    initial, final = (
        _assemble_tables(case, [getattr(record, state) for record in records])
        for state in ("initial_state", "final_state")
    )
    expected = reference.train_reference(case, {name: torch.from_numpy(weights) for name, weights in initial.items()})
    exempt_tables = {table.name for table in case.tables if _has_documented_training_change(case, table, records[0])}
    yield from _check_initial_weights(
        trial, _assemble_tables(case, [record.sharded_state for record in records]), records[0].plan
    )
    yield from _check_outputs(trial, records, expected, exempt_tables)
    yield from _check_sample_weight_gradients(case, records, expected, exempt_tables)
    for table in case.tables:
        name, sharding_type = table.name, records[0].plan[table.name][0]
        if table.frozen or not case.get_optimizer(table).learning_rate:
            if name not in exempt_tables and not np.array_equal(final[name], initial[name]):
                yield f"a frozen table trains ({sharding_type})", name
        elif name not in exempt_tables and (
            mismatch := _describe_mismatch(final[name], expected.weights[name], table.dtype)
        ):
            yield f"final weights differ ({sharding_type})", f"{name}: {mismatch}"


def compute_fingerprints(trial, records):
    """{cause: value}. Under our sharders, all trials of a case that have a cause must agree on its value."""
    if trial.uses_torchrec_sharders:
        return {}
    weights = _assemble_tables(trial.case, [record.sharded_state for record in records])
    input_names = [name for part in trial.case.collections if part.kind != "processed" for name in part.features]
    names_with_gradients = {name for record in records for step in record.sample_weight_gradients for name in step}
    weight_digest = _compute_digest(table.tobytes() for table in weights.values())
    rng_digest = _compute_digest(record.rng_state for record in records)
    return {
        "initial weights depend on the plan or the world size": weight_digest,
        f"the generator's state depends on the plan (world {trial.topology})": rng_digest,
        "whether the batch's weights get a gradient depends on the plan": names_with_gradients & set(input_names),
    }


def _compute_digest(parts):
    return hashlib.sha256(b"".join(parts)).digest()


def _has_documented_training_change(case, table, record):
    (sharding_type, column_blocks), optimizer = record.plan[table.name], case.get_optimizer(table)
    if table.name not in record.constrained_tables or table.frozen or not optimizer.learning_rate:
        return False
    if sharding_type == "data_parallel":
        return optimizer.name != "sgd"
    return column_blocks > 1 and optimizer.name == "rowwise_adagrad"


def _describe_mismatch(actual, expected, dtype):
    """A description of the mismatch between the arrays, or None."""
    actual, expected = np.float32(actual), expected.float().numpy()
    if actual.shape != expected.shape:
        return f"shape {actual.shape}, not {expected.shape}"
    errors = np.abs(actual - expected)
    is_mismatch = ~(errors <= TOLERANCES[dtype] * np.abs(expected).max(initial=1))
    return (
        f"{is_mismatch.sum()} of {is_mismatch.size} values, by up to {errors.max():.3g}" if is_mismatch.any() else None
    )


def _assemble_tensor(states, key_suffix):
    """One tensor from all ranks' shards. It is NaN where no rank has a shard, or where replicas disagree."""
    (key,) = (key for key in states[0] if key.endswith(key_suffix))
    shards = [(offsets, shard) for state in states for offsets, shard in state[key] if shard.size]
    shape, dtype = np.max([np.add(offsets, shard.shape) for offsets, shard in shards], axis=0), shards[0][1].dtype
    tensor, is_filled = np.zeros(shape, dtype), np.zeros(shape, bool)
    for offsets, shard in shards:
        region = tuple(map(slice, offsets, np.add(offsets, shard.shape)))
        tensor[region] = np.where(tensor[region] == shard, shard, np.nan) if is_filled[region].any() else shard
        is_filled[region] = True
    return tensor if is_filled.all() else np.where(is_filled, tensor, np.nan)


def _assemble_tables(case, states):
    """{table: weights}. A ZCH table has a row for each id, which has its initial value until the id has a slot."""
    tables = {}
    for collection in case.collections:
        for table in collection.tables:
            weights = _assemble_tensor(states, f".{table.name}.weight")
            if collection.zch:
                slot_ids = _assemble_tensor(states, f".{table.name}._mch_sorted_raw_ids").tolist()
                slots = dict(zip(slot_ids, _assemble_tensor(states, f".{table.name}._mch_remapped_ids_mapping")))
                weights = weights[
                    [slots.get(id_, -1) for id_ in compute_raw_ids(case, np.arange(table.row_count)).tolist()]
                ]
            tables[table.name] = weights
    return tables


def _check_initial_weights(trial, weights, plan):
    random_values = []
    for table in trial.case.tables:
        values, sharding_type = np.float32(weights[table.name]), plan[table.name][0]
        if table.init == "ramp":
            is_valid = (values == create_ramp(table.embedding_dim)).all()
        else:  # Both are uniform. The sample's deviation may be off by six standard errors.
            bound = (6 / table.embedding_dim if table.init == "kaiming" else 1 / table.row_count) ** 0.5
            deviation = np.sqrt(3 * np.square(values / bound).mean())
            is_valid = np.abs(values).max() <= bound * 1.001 and abs(deviation - 1) < 2.7 / values.size**0.5 + 0.002
            random_values.append(values)
        if not is_valid:
            yield f"initial weights are not the whole table's init_fn ({sharding_type})", f"{table.name}: {table.init}"
    # TorchRec's sharders repeat a seed on each rank, so only the column blocks of a row must differ there.
    groups = [values[0] for values in random_values]
    if random_values and not trial.uses_torchrec_sharders:
        groups = [np.concatenate(random_values, axis=None)]
    for group in groups:
        runs = np.ascontiguousarray(group).view("V16")  # of four values
        repeats = len(runs) - len(np.unique(runs))
        if repeats > len(runs) // 10_000:  # In large samples, fp16 values repeat by chance.
            yield "initial weights repeat", f"{repeats} of {len(runs)} runs of four values"


def _check_outputs(trial, records, expected, exempt_tables):
    batches = [batch for step in generate_batches(trial.case) for batch in step]
    for index, (batch, expected_values) in enumerate(zip(batches, expected.outputs, strict=True)):
        for collection_index, collection in enumerate(trial.case.collections):
            parts, keys = [record.outputs[index][collection_index] for record in records], list(collection.outputs)
            # TorchRec's order follows the plan.
            for outputs_by_key, values in () if trial.uses_torchrec_sharders else parts:
                if list(outputs_by_key) != keys:
                    yield f"keys are out of order ({collection.kind})", f"{list(outputs_by_key)}, not {keys}"
                elif collection.pooled and not np.array_equal(
                    values, np.hstack([*outputs_by_key.values()]), equal_nan=True
                ):
                    yield "values() is not the keys' outputs in order", f"batch {index}"
            for key, (table, name) in collection.outputs.items():
                sharding_type, feature = records[0].plan[table.name][0], batch.features[name]
                mismatch = _describe_mismatch(
                    np.concatenate([outputs_by_key[key] for outputs_by_key, _ in parts]),
                    expected_values[key],
                    table.dtype,
                )
                if mismatch and not (index and table.name in exempt_tables):
                    phase = "later" if index else "first"
                    yield (
                        f"{phase} outputs differ ({collection.kind}, {sharding_type})",
                        f"{key} in batch {index}: {mismatch}",
                    )
                if not collection.pooled:
                    lengths = [length for _, outputs_by_key in parts for length in outputs_by_key[key]]
                    if lengths != feature.get_lengths(feature.bag_indices):
                        yield f"lengths differ ({sharding_type})", f"{key} in batch {index}"


def _check_sample_weight_gradients(case, records, expected, exempt_tables):
    for index, expected_values in enumerate(expected.sample_weight_gradients):
        for collection in case.collections:
            for name in expected_values.keys() & collection.features:
                tables = [table for table in collection.tables if name in table.features]
                parts = [record.sample_weight_gradients[index].get(name) for record in records]
                parts = [part for part in parts if part is not None]
                # TorchRec sends a batch's own weights without their gradient. `compute_fingerprints` covers that.
                if (not parts and collection.kind != "processed") or (
                    index and exempt_tables & {t.name for t in tables}
                ):
                    continue
                if mismatch := _describe_mismatch(
                    sum(parts), expected_values[name], min(table.dtype for table in tables)
                ):
                    yield (
                        f"gradients of per-id weights differ ({collection.kind})",
                        f"{name} in step {index}: {mismatch}",
                    )
