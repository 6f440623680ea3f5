"""The rules of the layout that import-linter cannot check."""

import ast
import re
import sys
from pathlib import Path

import trio_pgpool
from trio_pgpool._session import state
from trio_pgpool._supervisor import worker_states

ROOT = Path(trio_pgpool.__file__).parent
PARTS = {"stream", "codec", "statements", "current", "route", "send", "ask"}
SPEAK_THE_PROTOCOL = ("_session", "_connect", "_bulk")
# Fields of other libraries' objects, which share their names with fields of ours.
OTHER_LIBRARIES_FIELDS = {
    "_request_cancel",
    "args",
    "check_hostname",
    "custom_sleep_data",
    "context",
    "deadline",
    "info",
    "password",
}


def nodes(kind):
    for path in sorted(ROOT.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, kind):
                yield path.relative_to(ROOT), node


def test_a_package_is_entered_through_its_init():
    deep = [
        f"{path}: {node.module}"
        for path, node in nodes(ast.ImportFrom)
        if node.level and "." in (node.module or "")
    ]
    assert not deep


def test_no_higher_layer_reaches_into_a_session():
    uses = [
        (path, node)
        for path, node in nodes(ast.Attribute)
        if ast.unparse(node.value).rpartition(".")[2] == "session"
        and path.parts[0] not in (*SPEAK_THE_PROTOCOL, "sqlalchemy")
    ]
    assert uses
    assert not [
        f"{path}:{node.lineno}"
        for path, node in uses
        if node.attr in PARTS or node.attr.startswith("_")
    ]


def test_no_module_assigns_the_fields_of_another_modules_class():
    declared = {}
    for path, node in nodes(ast.ClassDef):
        fields = declared.setdefault(path, set())
        for inner in ast.walk(node):
            if isinstance(inner, ast.Attribute) and ast.unparse(inner.value) == "self":
                fields.add(inner.attr)
            elif isinstance(inner, ast.AnnAssign | ast.Assign):
                fields.add(ast.unparse(getattr(inner, "target", None) or inner.targets[0]))
    ours = set().union(*declared.values())
    foreign = [
        f"{path}:{node.lineno} {ast.unparse(node)}"
        for path, node in nodes(ast.Attribute)
        if isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) != "self"
        and path.parts[0] != "testing"
        and node.attr in ours - declared.get(path, set()) - OTHER_LIBRARIES_FIELDS
    ]
    assert not foreign, "\n".join(foreign)


def test_one_package_has_the_private_names_of_asyncpg_and_trio_asyncio():
    def is_private(name):
        return name.startswith(("asyncpg.", "trio_asyncio"))

    users = {
        *(path for path, node in nodes(ast.ImportFrom) if is_private(node.module or "")),
        *(path for path, node in nodes(ast.Import) if any(is_private(n.name) for n in node.names)),
        *(
            path
            for path, node in nodes(ast.Attribute)
            if ast.unparse(node.value) == "asyncpg" and not node.attr[0].isupper()
        ),
    }
    assert {path.parts[0] for path in users} == {"_asyncpg"}


async def test_a_warm_read_enters_few_files_and_functions(pg_dsn):
    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(ROOT)):
            entered.add(frame.f_code)

    async with trio_pgpool.open_pool(pg_dsn, size=1) as pool:
        counts = []
        for _ in range(10):  # some meet a timer, or the second after which a plan is made anew
            entered = set()
            sys.setprofile(note)
            try:
                assert await pool.fetchval("select $1::int", 7) == 7
            finally:
                sys.setprofile(None)
            counts.append((len(entered), len({code.co_filename for code in entered})))
    functions, files = min(counts)
    assert 0 < functions <= 40
    assert files <= 15


def test_the_architecture_page_has_every_state():
    page = (ROOT.parent / "docs" / "architecture.md").read_text()
    for name in [*state.TRANSITIONS, *worker_states.TRANSITIONS]:
        assert f"| `{name}` |" in page


def test_a_group_with_a_possessive_repeat_is_atomic():
    """Write `(?>ab)*+`, and not `(?:ab)*+`. They mean the same, but for a bug in Python.

    Before 3.11.5, the latter keeps what a failed last round has consumed. Debian 12 has 3.11.2.
    """
    repeats = []
    for path in sorted(ROOT.rglob("*.py")):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            bare, opened = re.sub(r"\[[^\]]*\]", "x", re.sub(r"\\.", "x", line)), []
            for opening, repeat in re.findall(r"(\((?:\?>)?)|\)((?:[*+?]|\{[^ +]+\})\+)?", bare):
                if opening:
                    opened.append(opening)
                    continue
                group = opened.pop() if opened else ""
                if repeat:
                    repeats.append((f"{path.name}:{number}", group))
    assert len(repeats) > 10
    assert not [place for place, group in repeats if group != "(?>"]
