"""These tests need npm and Chromium, and fail without them. `.ci/run` installs them if need be."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from asv_bench import offline
from tests.bench.dashboard.project import Project
from tests.bench.dashboard.reader import Reader

BROWSERS = ["chromium", "chromium-browser", "google-chrome"]


@pytest.fixture(scope="session")
def npm(tmp_path_factory):
    cache = tmp_path_factory.mktemp("npm")
    offline.fetch(cache)
    return cache


@pytest.fixture(scope="module")  # Playwright runs an event loop, which other tests mustn't meet
def browser():
    path = os.getenv("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, "Install Chromium or Chrome, or set CHROMIUM to its path."
    with sync_playwright() as playwright:
        no_network = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[no_network])


@pytest.fixture
def project(tmp_path, npm):
    return Project(tmp_path, npm)


@pytest.fixture
def reader(browser, project):
    reader = Reader(browser, project.site)
    yield reader
    reader.close()
    assert reader.problems == []
