"""Both modules have all that the Trio classes have, declared with the same arguments."""

import ast
import inspect
import subprocess
import sys
from typing import get_type_hints

import pytest

import trio_pgpool
import trio_pgpool.asyncio
import trio_pgpool.sync

each_module = pytest.mark.parametrize("module", [trio_pgpool.asyncio, trio_pgpool.sync])


def declared(kind):
    """What a type checker sees: each method's definitions in the source, nearest class first."""
    methods = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("trio_pgpool"):
            own = {}
            for node in ast.walk(ast.parse(inspect.getsource(base))):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    own.setdefault(node.name, []).append(node)
            methods |= own
    return methods


def arguments(definitions):
    """Of the overloads, if there are any: names, positions and defaults, less `timeout`."""
    shapes = []
    for node in definitions[:-1] or definitions:
        given = node.args
        keywords = zip(given.kwonlyargs, given.kw_defaults, strict=True)
        shapes.append(
            (
                [[one.arg for one in group] for group in (given.posonlyargs, given.args)],
                {one.arg: default and ast.unparse(default) for one, default in keywords}
                | {"timeout": None},
                (bool(given.vararg), bool(given.kwarg)),
            )
        )
    return shapes


@each_module
@pytest.mark.parametrize("name", ["Pool", "Transaction", "Cursor", "Ticket", "Lanes"])
def test_each_public_call_has_a_typed_counterpart(module, name):
    original, counterpart = getattr(trio_pgpool, name), getattr(module, name)
    theirs, ours = declared(original), declared(counterpart)
    for method in (one for one in dir(original) if not one.startswith("_")):
        own_name = "close" if (method, module) == ("aclose", trio_pgpool.sync) else method
        assert hasattr(counterpart, own_name)
        assert arguments(ours[own_name]) == arguments(theirs[method]), method
        is_async = isinstance(theirs[method][0], ast.AsyncFunctionDef)
        assert isinstance(ours[own_name][0], ast.AsyncFunctionDef) == (
            is_async and module is trio_pgpool.asyncio
        )


@each_module
def test_each_opener_and_each_option_has_one_too(module):
    openers = [name for name in trio_pgpool.__all__ if name.startswith("open_")]
    assert openers
    for name in openers:
        ours, theirs = (inspect.signature(getattr(one, name)) for one in (module, trio_pgpool))
        assert ours.parameters == theirs.parameters
    options = get_type_hints(trio_pgpool.TransactionOptions)
    assert get_type_hints(module.TransactionOptions) == options | {"timeout": float | None}


def test_a_trio_program_imports_none_of_this():
    program = "import sys, trio_pgpool.sqlalchemy; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "trio_pgpool._pool" in modules
    assert "trio_pgpool._bridge" not in modules
