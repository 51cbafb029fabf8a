"""A device that is behind the host delays a report, and never loses it."""

import pytest
import torch

from rlstore import errors
from rlstore.collect.tensors.alarms import Alarms


@pytest.fixture
def behind(monkeypatch):
    """The copies to the host that have been asked for, and haven't happened."""
    queue, copy = [], torch.Tensor.copy_

    def queued(target, source, non_blocking):
        source = source.clone()
        queue.append(lambda: copy(target, source))

    monkeypatch.setattr(torch.Tensor, "copy_", queued)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    return queue


def test_a_fault_is_reported_once_the_device_has_caught_up(behind):
    alarms = Alarms(torch.device("cpu"))
    alarms.cast(("action",), torch.tensor([0.5]), torch.int64)
    alarms.cast(("action",), torch.tensor([1.0]), torch.int64)
    for copy in behind:
        copy()
    with pytest.raises(errors.DtypeError, match='In an earlier step, "action"'):
        alarms.cast(("action",), torch.tensor([2.0]), torch.int64)
    alarms.settle()


def test_settling_reports_what_the_host_never_saw(behind):
    alarms, reports = Alarms(torch.device("cpu")), []
    for fault, values in (("early", [True, False]), ("never", [False, False])):
        for value in values:
            alarms.watch(fault, torch.tensor([value]), lambda fault=fault: reports.append(fault))
    assert not reports
    alarms.settle()
    alarms.settle()
    assert reports == ["early"]
