"""Converts a checkpoint, with no process group, to what TorchRec alone can load. See docs/serving.md."""

from .summary import Export, IdsDoNotFit
from .targets import export_for_serving, export_for_training, export_unsharded

__all__ = ["Export", "IdsDoNotFit", "export_for_serving", "export_for_training", "export_unsharded"]
