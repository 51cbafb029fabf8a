import functools
import http.server
import json
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from asv_bench import dashboard, offline, trees

asv = pytest.importorskip("asv")


def test_asvs_page_needs_nothing_remote_afterwards():
    page = (Path(asv.__file__).parent / "www" / "index.html").read_text()
    local = offline.localise(page)
    assert not re.search(r'src="(https?:)?//|<link[^>]*//', local)
    assert local.count('"vendor/') == len(offline.REMOTE_TAG.findall(page)) > 0


def test_an_unknown_remote_script_is_refused():
    with pytest.raises(trees.UsageError, match="new.js"):
        offline.localise('<script src="https://example.com/new.js"></script>')


def test_a_damaged_download_is_refused(tmp_path):
    (tmp_path / f"{offline.PACKAGES[0].folder}.tgz").write_bytes(b"half a file")
    with pytest.raises(trees.UsageError, match="delete it"):
        offline.fetch(tmp_path)


def test_the_newest_commits_of_a_range_come_oldest_first(repo):
    history = trees.git(repo, "rev-list", "--reverse", "HEAD").decode().split()
    assert dashboard.commits(repo, "HEAD", 2) == history[1:]
    assert dashboard.commits(repo, "HEAD~2..HEAD~1", 5) == history[1:2]


@pytest.mark.parametrize(
    ("span", "message"), [("nope..HEAD", "Unknown revision"), ("HEAD..HEAD", "No commit")]
)
def test_a_bad_range_is_named(repo, tmp_path, capsys, span, message):
    assert dashboard.main([f"--repo={repo}", f"--range={span}", f"--output={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(
    not (shutil.which("npm") and shutil.which("chromium")), reason="needs npm and Chromium"
)
def test_the_graphs_draw_in_a_browser_with_no_network(repo, suite, tmp_path, monkeypatch):
    output = tmp_path / "output"
    offline.fetch(output / "npm")
    monkeypatch.setenv("HOME", str(tmp_path))  # asv keeps its list of machines there
    assert dashboard.main([f"--repo={repo}", f"--suite={suite}", f"--output={output}"]) == 0

    site = output / "html"
    (graph,) = site.glob("graphs/summary/toy.Calls.time_first.json")
    assert [point[1] for point in json.loads(graph.read_text())] == pytest.approx(
        [1e-3, 2e-3, 3e-3]
    )

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = [
            "chromium",
            *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"),
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            f"--user-data-dir={tmp_path / 'profile'}",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            *("--virtual-time-budget=5000", "--dump-dom"),
            f"http://127.0.0.1:{server.server_port}/#toy.Calls.time_first",
        ]
        try:
            page = subprocess.run(browser, capture_output=True, text=True, timeout=120).stdout
        finally:
            server.shutdown()
    assert 'class="flot-base"' in page
    # The axis reaches the last commit's 3 ms. Rounding of the first, 1 ms, decides its unit.
    assert re.search(r">3\.00(e\+3)?</div>", page)
