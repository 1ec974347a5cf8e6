import sys
from unittest.mock import Mock

# TorchRec's test helpers import this, and its wheel leaves it out. Only tests that need several GPUs use it.
sys.modules.setdefault("torchrec.distributed.tests.test_sequence_model", Mock())
