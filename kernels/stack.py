"""On import, checks that torch, FBGEMM and TorchRec are installed and belong together."""

import importlib
from importlib import metadata

# torch release -> the FBGEMM and TorchRec release built against it.
MATCHED = {"2.13": "1.8", "2.14": "1.9"}


class StackError(ImportError):
    """torch, FBGEMM or TorchRec is missing, or their versions do not match."""


def _release(*distributions: str) -> str | None:
    for name in distributions:
        try:
            return ".".join(metadata.version(name).split(".")[:2])
        except metadata.PackageNotFoundError:
            continue
    return None


def _advice(problem: str) -> StackError:
    torch = _release("torch")
    found = {"torch": torch, "FBGEMM": _release("fbgemm-gpu-cpu", "fbgemm-gpu"), "torchrec": _release("torchrec")}
    listed = ", ".join(f"{name} {release or 'missing'}" for name, release in found.items())
    torch = torch if torch in MATCHED else next(iter(MATCHED))
    rest = MATCHED[torch]
    return StackError(
        f"Shardwright needs a matched torch, FBGEMM and TorchRec, but {problem}.\n"
        f"Found: {listed}.\n"
        "With an NVIDIA GPU:\n"
        f"  pip install 'torch=={torch}.*' 'fbgemm-gpu=={rest}.*' 'torchrec=={rest}.*'\n"
        "Without one (FBGEMM's two builds write the same files, so remove both first):\n"
        "  pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu\n"
        f"  pip install 'torch=={torch}.*' 'fbgemm-gpu-cpu=={rest}.*' "
        "tensordict torchmetrics==1.0.3 tqdm pyre-extensions\n"
        f"  pip install --no-deps 'torchrec=={rest}.*'"
    )


def require_stack() -> None:
    """Import the stack, or say what to install. Nightly and source builds pass if they import."""
    for module in ("torch", "fbgemm_gpu", "torchrec"):
        try:
            importlib.import_module(module)
        except (ImportError, OSError, AttributeError, RuntimeError) as error:
            raise _advice(f"importing {module} failed ({error})") from error
    torchrec, oldest = _release("torchrec"), min(MATCHED.values())
    if torchrec and [int(part) for part in torchrec.split(".")] < [int(part) for part in oldest.split(".")]:
        raise _advice(f"TorchRec {torchrec} is older than {oldest}")


require_stack()
