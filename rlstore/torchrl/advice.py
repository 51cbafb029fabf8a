"""What TorchRL has and this module lacks, each with the way to do the same in rlstore."""

_RAY = "Use rlstore.distributed.RayReplayBuffer."
_FORMAT = "Checkpoints have rlstore's own format. dedupe= and frame_stack= make them smaller."
_FIXED = "A buffer's parts are fixed. Make a new one with others, and extend() it with this one."
_SCHEDULE = "Assign rb.sampler.alpha or rb.sampler.beta in the training loop."
_MIXTURE = "Use rlstore.Mixture, which draws from several buffers."

CLASSES = {
    "TensorStorage": "Make a LazyTensorStorage of that length, and extend() its buffer.",
    "LazyStackStorage": "Any storage takes entries whose size varies, if ragged= names them.",
    "CompressedListStorage": "Pass compress= to a LazyTensorStorage.",
    "ReplayBufferEnsemble": _MIXTURE,
    "SamplerEnsemble": _MIXTURE,
    "StorageEnsemble": _MIXTURE,
    "RayReplayBuffer": _RAY,
    "RemoteTensorDictReplayBuffer": _RAY,
    "LinearScheduler": _SCHEDULE,
    "LambdaScheduler": _SCHEDULE,
    "StepScheduler": _SCHEDULE,
    "Sampler": "Subclass rlstore.Sampler, and define its draw().",
    "Writer": "Pass eviction= to the buffer.",
    "ImmutableDatasetWriter": "Leave it out.",
    "PromptGroupSampler": "Use rlstore.GroupSampler.",
    "HERReplayBuffer": "Pass hindsight=rlstore.Hindsight(...) to the buffer.",
}

# The arguments of a buffer that are taken only at these values.
ARGUMENTS: dict[str, tuple[tuple[object, ...], str]] = {
    "sample_unit": ((None,), "Use a SliceSampler, or time_offsets=."),
    "checkpointer": ((None,), _FORMAT),
    "service_backend": (("direct",), _RAY),
    "service_backend_options": ((None, {}), _RAY),
    "transport": (("auto", "direct"), _RAY),
    "transport_options": ((None, {}), _RAY),
}

MEMBERS = {
    "set_sampler": _FIXED,
    "set_storage": _FIXED,
    "set_writer": _FIXED,
    "set_rng": "Pass generator= to the constructor.",
    "writer": "write_count counts the writes, and slots()[-1] is the newest item's slot.",
    "_writer": "write_count counts the writes, and slots()[-1] is the newest item's slot.",
    "register_save_hook": _FORMAT,
    "register_load_hook": _FORMAT,
    "mark_update": "update_priority() sets priorities, and the sampler sees every other change.",
    "update_if_present": "Use update(index, entries, generation).",
    "submit_update_if_present": "Use update(index, entries, generation).",
    "read_all_in_order": "Use rb[:], or for the oldest item first, rb[rb.slots()].",
    "write_all": "Use rb[:] = data.",
    "query": 'get(keys) reads some entries of every item, with their slots under "index".',
    "stats": "Use len(), write_count and nbytes.",
    "next": "Use sample(), or iterate.",
    "as_dataset": "A buffer can be given to a DataLoader as it is.",
    "export": "Use save(), or rlstore.datasets.to_minari.",
    "synchronize": "Every call has finished when it returns.",
    "initialized": "A buffer is ready once it is made.",
    "as_remote": _RAY,
    "service_backend": _RAY,
    "is_alive": _RAY,
    "start": _RAY,
    "client": _RAY,
    "prioritized_sampler": "Use sampler.",
}
