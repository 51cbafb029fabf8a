"""The shared file, without the processes."""

from contextlib import closing

import pytest
import torch

from rlstore import Workspace, errors
from rlstore.collect.handover import SharedFile, read, write
from rlstore.schema.recycling import Recycler
from rlstore.system.files import nameless_file
from tests.collect.support import contents

pytestmark = pytest.mark.posix


@pytest.fixture
def readers():
    with (
        closing(SharedFile(nameless_file(on_disk=False))) as a,
        closing(SharedFile(nameless_file(on_disk=False))) as b,
    ):
        yield a, b


def batch(width, size):
    workspace = Workspace()
    for t in range(2):
        workspace[t] = {
            "rows": [torch.randn(size * i, 2) for i in range(width)],
            "large": torch.randn(width, 2**14),
            "half": torch.randn(width, 3).bfloat16(),
            "nothing": torch.zeros(width, 0),
            "differs between workers": torch.randn(width, width),
            "sparse": torch.eye(width).to_sparse(),
            "next": {"done": torch.rand(width, 1) < 0.5, "word": ["é" * size] * width},
        }
    return workspace


@pytest.mark.parametrize("widths", [(2,), (2, 2), (3, 2)])
def test_it_equals_cat_batch_and_later_batches_leave_it_alone(readers, widths):
    memory, received, expected = Recycler(), [], []
    for size in (1, 1_000, 0, 2):  # the file grows, and is then larger than needed
        parts = [batch(width, size) for width in widths]
        notes = [(r, write(r.descriptor, part)) for r, part in zip(readers, parts, strict=False)]
        received.append(read(notes, memory))
        expected.append(Workspace.cat_batch(parts))
    assert list(map(contents, received)) == list(map(contents, expected))


def test_workers_must_agree_on_the_keys(readers):
    parts = [Workspace(), Workspace()]
    parts[0][0] = {"a": torch.ones(1)}
    parts[1][0] = {"a": torch.ones(1), "b": torch.ones(1)}
    notes = [(r, write(r.descriptor, part)) for r, part in zip(readers, parts, strict=True)]
    with pytest.raises(errors.EntryError, match='have "b", and others'):
        read(notes, Recycler())
