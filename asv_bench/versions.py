"""A benchmark's version: a hash that changes when its workload does, and not otherwise."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

# These attributes choose the cases and how often they run. They don't change what a case measures.
SCHEDULING = {"params", "param_names", "repeat", "timeout"}

Origin = tuple[str, str | None]  # a module, and a name in it unless the module itself is meant


def version(owner: Callable[..., object]) -> str:
    """A hash of the class or function `owner`, and of what it uses in the suite and its workloads.

    Comments, docstrings, annotations, layout and the code that it doesn't use leave it as it is.
    """
    source = sorted(ast.unparse(statement) for _, statement in statements_used(owner))
    return hashlib.sha256("\n".join(source).encode()).hexdigest()


def statements_used(owner: Callable[..., object]) -> list[tuple[str, ast.stmt]]:
    """The top-level statements that `owner` depends on, each with its module's name."""
    suite = owner.__module__.rpartition(".")[0] or owner.__module__
    found: dict[ast.stmt, str] = {}

    def visit(module: str, name: str | None) -> None:
        """Take what defines `name` in `module`, or all of the module if `name` is None."""
        if not f"{module}.".startswith((f"{suite}.", "asv_bench.workloads.")):
            return
        statements, imports = _parse(module)
        if name in imports:
            visit(*imports[name])
        for statement, defined in statements:
            if statement not in found and (name is None or name in defined or not defined):
                found[statement] = module
                for used, attribute in _references(statement):
                    home, imported = imports.get(used, (module, used))
                    visit(home, imported or attribute)

    for name in (owner.__name__, "setup"):  # asv also runs a module's own `setup`
        visit(owner.__module__, name)
    return [(module, statement) for statement, module in found.items()]


def _references(node: ast.AST) -> Iterator[tuple[str, str | None]]:
    """Each name in `node`, with the attribute that is taken from it, if any."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        yield node.value.id, node.attr
    elif isinstance(node, ast.Name):
        yield node.id, None
    else:
        for child in ast.iter_child_nodes(node):
            yield from _references(child)


@cache
def _parse(module: str) -> tuple[list[tuple[ast.stmt, set[str]]], dict[str, Origin]]:
    """A module's statements with the names that each defines, and where its imports come from."""
    namespace = vars(sys.modules[module])
    statements, imports = [], {}
    for node in _Bare().visit(ast.parse(Path(namespace["__file__"]).read_bytes())).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = alias.asname or alias.name
                if inspect.ismodule(namespace.get(name)):
                    imports[name] = (namespace[name].__name__, None)
                elif isinstance(node, ast.ImportFrom):
                    home = [module.rsplit(".", node.level)[0]] if node.level else []
                    imports[name] = (".".join(filter(None, [*home, node.module])), alias.name)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            statements.append((node, {node.name}))
        else:
            statements.append((node, _assigned(node)))
    return statements, imports


def _assigned(statement: ast.stmt) -> set[str]:
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}


class _Bare(ast.NodeTransformer):
    """Drops what has no effect on a measurement."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.body = [s for s in node.body if not set() < _assigned(s) <= SCHEDULING]
        return self.generic_visit(node)
