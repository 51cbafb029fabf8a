from pathlib import Path

import pytest

import rlstore
from asv_bench import trees


def test_a_revision_is_exported_without_touching_the_checkout(repo, tmp_path):
    (repo / "rlstore" / "__init__.py").write_text("uncommitted")
    tree = trees.resolve("HEAD~1", repo, tmp_path / "exports")
    assert (tree.path / "rlstore" / "__init__.py").read_text().endswith("return 2e-3")
    assert tree.label == f"HEAD~1 ({tree.path.name[:8]})"
    assert (repo / "rlstore" / "__init__.py").read_text() == "uncommitted"
    assert trees.resolve(tree.path.name, repo, tmp_path / "exports").path == tree.path


def test_a_folder_needs_no_repository(make_tree, tmp_path):
    folder = make_tree("exported")
    assert trees.resolve(str(folder), tmp_path / "nowhere").path == folder


@pytest.mark.parametrize("name", ["no-such-branch", "", "--all", "HEAD~9", "HEAD~1..HEAD"])
def test_an_unknown_revision_is_named(name, repo, tmp_path):
    with pytest.raises(trees.UsageError, match=f"Unknown revision '{name}'"):
        trees.resolve(name, repo, tmp_path / "exports")


def test_a_shadowed_tree_is_refused(make_tree):
    trees.require_imported_from(Path(rlstore.__file__).parents[1])
    with pytest.raises(RuntimeError, match="would be imported from"):
        trees.require_imported_from(make_tree("other"))
