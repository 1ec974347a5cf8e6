"""The error type of saves and loads, and the text that it gives for any other exception."""

from ..zch.reshard import CheckpointError

__all__ = ["CheckpointError", "describe_error"]


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
