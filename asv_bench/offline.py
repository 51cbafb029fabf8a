"""Makes asv's published site work offline: it loads its scripts from CDNs, so npm supplies them."""

import base64
import hashlib
import re
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from asv_bench.trees import UsageError


@dataclass(frozen=True)
class Package:
    spec: str
    sha512: str  # of its archive, as npm gives it
    files: tuple[str, ...]  # the names that asv's page asks for, and what those load

    @property
    def folder(self) -> str:
        return self.spec.replace("@", "-")


PACKAGES = [
    Package(
        "jquery@3.3.1",
        "Ubldcmxp5np52/ENotGxlLe6aGMvmF4R8S6tZjsP6Knsaxd/xp3Zrh50cG93lR6nPXyUFwzN3ZSOQI0wRJNdGg==",
        ("dist/jquery.min.js", "LICENSE.txt"),
    ),
    Package(
        "flot@0.8.3",
        "xg2otcTJDvS+ERK+my4wxG/ASq90QURXtoM4LhacCq0jQW2jbyjdttbRNqU2cPykrpMvJ6b2uSp6SAgYAzj9tQ==",
        (
            "jquery.flot.js",
            "jquery.flot.time.js",
            "jquery.flot.selection.js",
            "jquery.flot.categories.js",
            "LICENSE.txt",
        ),
    ),
    Package(
        "flot-orderbars@1.0.0",
        "Jv51fvzevUjNXEeozpwEKfPjhiZhfiJddv0WHjduUTCmSF+7T5K7C9c9Y1wIVmUhDBv5fLMjgbwKecT0GIKPZA==",
        ("js/jquery.flot.orderBars.js",),
    ),
    Package(
        "stupid-table-plugin@1.1.3",
        "2Vk7XouQPxUQPRe9w0Fu7ZZ8kHLK7rDoLMsCgtKxRNJ7f4dSOGvW9CkHsq5wD6QsaEnWoyLBYH3xOEsrK3yWBg==",
        ("stupidtable.min.js", "LICENSE"),
    ),
    Package(
        "blueimp-md5@2.19.0",
        "DRQrD6gJyy8FbiE4s+bDoXS9hiW3Vbx5uCdwvcCf3zLHL+Iv7LtGHLpr+GZV8rHG8tK766FGYBwRbu8pELTt+w==",
        ("js/md5.min.js", "LICENSE.txt"),
    ),
    Package(
        "bootstrap@3.1.1",
        "TAzqS8E/ISpVHP29gYhy+1NSV+FJwApDVQhDfgLYsIuUDJiqJzH2DfORN5tiu+Ie2iBLrzEG34t4Rf465cigqg==",
        (
            "dist/js/bootstrap.min.js",
            "dist/css/bootstrap.min.css",
            "dist/fonts/glyphicons-halflings-regular.woff",
            "LICENSE",
        ),
    ),
]
REMOTE_TAG = re.compile(r'<(?:script|link)\b[^>]*?"(https://[^"]+)"[^>]*>')


def fetch(cache: Path) -> None:
    """Put each package's archive in `cache`. Only the first run needs npm and the network."""
    cache.mkdir(parents=True, exist_ok=True)
    archives = {package: cache / f"{package.folder}.tgz" for package in PACKAGES}
    if lacking := [package.spec for package, archive in archives.items() if not archive.exists()]:
        if (npm := shutil.which("npm")) is None:
            raise UsageError("The dashboard's scripts come from npm: install Node.js.")
        done = subprocess.run([npm, "pack", *lacking], cwd=cache, capture_output=True, text=True)
        if done.returncode:
            raise UsageError(f"`npm pack` failed:\n{done.stderr}")
    for package, archive in archives.items():
        digest = base64.b64encode(hashlib.sha512(archive.read_bytes()).digest()).decode()
        if digest != package.sha512:
            raise UsageError(f"{archive} is not the published {package.spec}: delete it.")


def install(site: Path, cache: Path) -> None:
    """Unpack the packages' files into the site's vendor/."""
    for package in PACKAGES:
        with tarfile.open(cache / f"{package.folder}.tgz") as archive:
            for name in package.files:
                target = site / "vendor" / package.folder / name
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(archive.extractfile(f"package/{name}").read())


def copy_of(name: str) -> str | None:
    """Where in the site `install` puts the script or style sheet `name`, if it has it."""

    def plain(path: str) -> str:  # jquery-3.3.1.min.js is jquery.js
        return re.sub(r"-[\d.]+\d|\.min", "", PurePosixPath(path).name)

    copies = {plain(file): f"vendor/{p.folder}/{file}" for p in PACKAGES for file in p.files}
    return copies.get(plain(name))


def localise(html: str) -> str:
    """`html` with every remote script and style sheet replaced by its copy under vendor/."""

    def replace(tag: re.Match[str]) -> str:
        if (copy := copy_of(tag[1])) is None:
            raise UsageError(f"This asv's site loads {tag[1]}: add its package to {__file__}.")
        if copy.endswith(".css"):
            return f'<link rel="stylesheet" href="{copy}">'
        return f'<script src="{copy}" onerror="js_load_failure()">'

    return REMOTE_TAG.sub(replace, html)
