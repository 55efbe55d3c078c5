"""What a module needs to check its own state while Dynamo or DistributedDataParallel runs it."""

import operator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

assert_in_graph = torch._assert_async
version_of = operator.attrgetter("_version")


def inside_data_parallel() -> bool:
    """Whether the caller runs within the forward pass of a DistributedDataParallel."""
    return DistributedDataParallel._get_active_ddp_module() is not None


def guard_on_fault(module: torch.nn.Module) -> None:
    """Under Dynamo, raises the module's property `_fault` unless it is empty, and has it read before each later call.

    The property runs among the graph's guards, so it may read version counters and adds nothing to the graph.
    """
    from torch._dynamo.comptime import comptime

    comptime(_install_guard)


def _install_guard(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    if fault := module.value._fault:
        raise RuntimeError(fault)
    install_guard(AttrSource(module.source, "_fault").make_guard(GuardBuilder.EQUALS_MATCH))
