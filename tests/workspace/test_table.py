"""How a workspace prints."""

import torch

from rlstore import Workspace
from rlstore.schema.table import Line, as_text, shape_text


def test_text():
    ws = Workspace()
    ws[0] = {
        "obs": torch.zeros(2, 300),
        "next": {"nodes": [torch.zeros(5, 16), torch.zeros(60, 16)]},
        "links": torch.eye(2, 9).to_sparse(),
        "a\nb": ["é", ""],
    }
    ws.set("obs", 1, torch.zeros(2, 300))
    assert repr(ws).splitlines() == [
        "Workspace(time_size=1..2, batch_size=2)",
        "  key                dtype           shape        bytes",
        '  "obs"              float32         (300,)       4,800',
        '  ("next", "nodes")  float32         (5..60, 16)  4,160',
        '  "links"            float32 sparse  (9,)            24',
        "  'a\\nb'             str             ()               2",
    ]
    assert repr(Workspace()) == "Workspace(time_size=0, batch_size=0)"


def test_html_escapes_keys():
    ws = Workspace()
    ws.set("<script>&", 0, torch.zeros(2))
    html = ws._repr_html_()
    assert "&lt;script&gt;&amp;" in html and "<script>" not in html and html.count("<tr>") == 2


def test_shapes_and_a_bare_item():
    assert [shape_text((), ()), shape_text([1], [2])] == ["()", "(1..2,)"]
    assert "(item)" in as_text("title", [Line((), "int64", "()", 8)])
