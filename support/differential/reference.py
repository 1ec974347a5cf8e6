"""Trains a case in plain torch, on whole tables and global batches. It does not depend on plans or ranks."""

from dataclasses import dataclass, field, replace

import torch
from torch.nn import functional

from .cases import EPS, LEARNING_RATE_DECAY, create_position_weights, generate_batches

BETAS = 0.9, 0.999  # Adam's


@dataclass
class ExpectedResults:
    weights: dict  # {table: its rows after the last step}
    outputs: list = field(default_factory=list)  # for each batch, {key: tensor}
    sample_weight_gradients: list = field(default_factory=list)  # for each step, {feature: tensor}


@dataclass
class OptimizerState:
    """A table's optimizer state."""

    exp_avg_sq: torch.Tensor
    exp_avg: torch.Tensor
    step_count: int = 0


def train_reference(case, initial):
    expected = ExpectedResults({name: weight.clone() for name, weight in initial.items()})
    states = {name: OptimizerState(*torch.zeros(2, *weight.shape)) for name, weight in initial.items()}
    rate_factor = 1.0
    for step, batches in zip(case.steps, generate_batches(case)):
        passes = [_run_forward_and_backward(case, batch, expected.weights) for batch in batches]
        expected.outputs += [outputs for outputs, _, _ in passes]
        # After two forward passes, these gradients depend on when the fused optimizer changes the rows.
        expected.sample_weight_gradients.append(passes[0][2] if step == "train" else {})
        if step == "evaluate":
            continue
        for table in (table for table in case.tables if not table.frozen):
            name, optimizer = table.name, case.get_optimizer(table)
            updates = [(result[1][name], _get_read_mask(table, batch)) for batch, result in zip(batches, passes)]
            if not case.optimizer_in_backward:
                gradients, masks = map(torch.stack, zip(*updates))
                updates = [(gradients.sum(0), masks.any(0))]
            optimizer = replace(optimizer, learning_rate=optimizer.learning_rate * rate_factor)
            for gradient, is_read in reversed(updates):  # The backward pass runs the latest forward pass first.
                _apply_update(optimizer, expected.weights[name], states[name], gradient, is_read)
        rate_factor *= LEARNING_RATE_DECAY if case.scheduler else 1
    return expected


def _run_forward_and_backward(case, batch, weights):
    tables = {name: weight.float().clone().requires_grad_() for name, weight in weights.items()}
    outputs, sample_weights = {}, {}
    for collection in case.collections:
        for name in collection.features if collection.weighted else ():
            initial_values = (
                create_position_weights(name) if collection.kind == "processed" else batch.features[name].weights
            )
            sample_weights[name] = torch.tensor(initial_values, requires_grad=True)
        for key, (table, name) in collection.outputs.items():
            feature = batch.features[name]
            bags, positions, ids = torch.from_numpy(feature.get_entries(feature.bag_indices))
            ids = _replace_invalid_ids(table, ids)
            if not collection.pooled:
                outputs[key] = functional.embedding(ids, tables[table.name])
                continue
            scales = None
            if collection.weighted:
                scales = sample_weights[name][positions if collection.kind == "processed" else (bags, positions)]
            starts = torch.tensor([0, *feature.get_lengths(feature.bag_indices)]).cumsum(0)[:-1]
            outputs[key] = functional.embedding_bag(
                ids, tables[table.name], starts, mode=table.pooling, per_sample_weights=scales
            )
    sum((output * torch.from_numpy(batch.gradients[key])).sum() for key, output in outputs.items()).backward()
    return (
        {key: output.detach() for key, output in outputs.items()},
        {name: table.grad for name, table in tables.items()},
        {name: scales.grad for name, scales in sample_weights.items()},
    )


def _replace_invalid_ids(table, ids):
    """As FBGEMM's bounds check does."""
    return torch.where((ids < 0) | (ids >= table.row_count), 0, ids)


def _get_read_mask(table, batch):
    is_read = torch.zeros(table.row_count, 1, dtype=torch.bool)
    for feature in (batch.features[name] for name in table.features):
        is_read[_replace_invalid_ids(table, torch.from_numpy(feature.get_entries(feature.bag_indices)[2]))] = True
    return is_read


def _apply_update(optimizer, weight, state, gradient, is_read):
    if optimizer.weight_decay:  # L2
        gradient = gradient + optimizer.weight_decay * weight * is_read
    if optimizer.name == "adam":  # Sparse: the rows that were not read keep their state.
        state.step_count += 1
        state.exp_avg.lerp_(gradient, (1 - BETAS[0]) * is_read)
        state.exp_avg_sq.lerp_(gradient.square(), (1 - BETAS[1]) * is_read)
        exp_avg, exp_avg_sq = (
            moment / (1 - beta**state.step_count) for moment, beta in zip((state.exp_avg, state.exp_avg_sq), BETAS)
        )
        gradient = is_read * exp_avg / (exp_avg_sq.sqrt() + EPS)
    elif optimizer.name != "sgd":
        state.exp_avg_sq += (
            gradient.square() if optimizer.name == "adagrad" else gradient.square().mean(1, keepdim=True)
        )
        gradient = gradient / (state.exp_avg_sq.sqrt() + EPS)
    weight.copy_(weight.float() - optimizer.learning_rate * gradient)
