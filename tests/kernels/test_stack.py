import sys

import pytest

from shardwright.kernels import stack


def test_a_missing_library_gets_the_matching_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "fbgemm_gpu", None)
    monkeypatch.setattr(stack, "_release", lambda *names: "2.14" if names == ("torch",) else None)
    with pytest.raises(ImportError, match=r"(?s)torch 2.14, FBGEMM missing.*fbgemm-gpu-cpu==1\.9.*torchrec==1\.9"):
        stack.require_stack()


def test_an_old_torchrec_is_refused(monkeypatch):
    monkeypatch.setattr(stack, "_release", lambda *names: "1.2")
    with pytest.raises(ImportError, match=r"TorchRec 1.2 is older than 1.8"):
        stack.require_stack()
