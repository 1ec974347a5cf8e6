"""Tells TorchRec the pod size when a plan is carried out, so that planning changes nothing in the process."""

import os
from dataclasses import dataclass

from torchrec.distributed.types import ModuleShardingPlan, ShardingPlan


@dataclass
class PlanForPods(ShardingPlan):
    pod_size: int = 1

    def get_plan_for_module(self, module_path: str) -> ModuleShardingPlan | None:
        """TorchRec calls this before it shards a module, and builds table-row-wise groups from the variable."""
        os.environ["TORCHREC_RESOLVED_POD_SIZE"] = str(self.pod_size)
        return super().get_plan_for_module(module_path)
