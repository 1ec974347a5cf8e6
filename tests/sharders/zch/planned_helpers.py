"""What test_planned.py shares with other test files."""

from torchrec.modules import mc_modules

POLICIES = [mc_modules.LFU_EvictionPolicy, mc_modules.LRU_EvictionPolicy, mc_modules.DistanceLFU_EvictionPolicy]


class OwnPolicy(mc_modules.LRU_EvictionPolicy):
    pass
