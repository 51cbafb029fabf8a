"""What TorchRL has and this module lacks, each with the way to do the same in rlstore."""

_RAY = "Use rlstore.distributed.RayReplayBuffer."
_FORMAT = "Checkpoints have rlstore's own format. dedupe= and frame_stack= make them smaller."
_SCHEDULE = "Assign rb.sampler.alpha or rb.sampler.beta in the training loop."
_MIXTURE = "Use rlstore.Mixture, which draws from several buffers."
_QUERY = "get(keys) reads entries of every item, and an EpisodeSampler draws whole episodes."
_UNIT = "Use a SliceSampler, or time_offsets=."
FIXED = "Make a new buffer with other parts, and extend() it with this one."
OWN_SAMPLER = "Subclass rlstore.Sampler, and define its draw()."
_CHECKPOINTERS = "CompressedListStorage FlatStorage H5Storage ListStorage NestedStorage "
_CHECKPOINTERS += "StorageEnsemble TensorStorage"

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
    "Sampler": OWN_SAMPLER,
    "Writer": "Pass eviction= to the buffer.",
    "ImmutableDatasetWriter": "Leave it out.",
    "PromptGroupSampler": "Use rlstore.GroupSampler.",
    "HERReplayBuffer": "Pass hindsight=rlstore.Hindsight(...) to the buffer.",
    "HindsightStrategy": "Pass strategy= to rlstore.Hindsight.",
    "RateLimitedReplayBuffer": "Pass samples_per_insert= to the buffer.",
    "ConsumingSampler": "Pass max_uses= to the buffer.",
    "StalenessAwareSampler": "get() the items' versions, and remove() the stale ones.",
    "StreamingSliceSampler": "Use rlstore.SliceSampler.",
    "ReplayBufferDataset": "A buffer can be given to a DataLoader as it is.",
    "Storage": "Use ListStorage, LazyTensorStorage or LazyMemmapStorage.",
    "WriterEnsemble": _MIXTURE,
    **dict.fromkeys(["SampleUnit", "Sequence", "SubgoalTriplet", "Transition"], _UNIT),
    **dict.fromkeys(["Trajectory", "filter_trajectories", "iter_trajectories"], _QUERY),
    **{f"{name}Checkpointer": _FORMAT for name in _CHECKPOINTERS.split()},
}

# The arguments of a buffer that are taken only at these values.
ARGUMENTS: dict[str, tuple[tuple[object, ...], str]] = {
    "sample_unit": ((None,), _UNIT),
    "checkpointer": ((None,), _FORMAT),
    "service_backend": (("direct",), _RAY),
    "service_backend_options": ((None, {}), _RAY),
    "transport": (("auto", "direct"), _RAY),
    "transport_options": ((None, {}), _RAY),
}

MEMBERS = {
    "set_sampler": FIXED,
    "set_storage": FIXED,
    "set_writer": FIXED,
    "_transform": "Use transform, append_transform() and insert_transform().",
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

STORAGE_MEMBERS = {
    "_storage": "storage[:] is a copy of the items. A memmap storage's files are in scratch_dir.",
    "get": "Use storage[index].",
    "set": "Use the buffer's extend(), or rb[index] = data.",
    "shape": "Use len().",
}
