"""An Accelerator's arguments for ``"fsdp"``, or for a stage of ZeRO such as ``"2"``, on CPUs."""

import accelerate


def plugin(layout):
    state = accelerate.PartialState(cpu=True)
    if layout == "fsdp":  # Accelerate shards only on what it takes for GPUs.
        state.distributed_type = accelerate.DistributedType.MULTI_GPU
        return {"fsdp_plugin": accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)}
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # It would spend minutes compiling one.
    return {"deepspeed_plugin": accelerate.DeepSpeedPlugin(zero_stage=int(layout))}
