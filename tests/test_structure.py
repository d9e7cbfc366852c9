"""The module reads from top to bottom, and keeps processes and the terminal in their sections."""

import ast
import importlib.util
import re
import sys
import sysconfig
from pathlib import Path

import kubexm

TEXT = Path(kubexm.__file__).read_text(encoding="utf-8")
SCOPES = (
    ast.FunctionDef,
    ast.Lambda,
    ast.ClassDef,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
    ast.GeneratorExp,
)


def sections(text):
    """Each banner's name, with the statements below it."""
    banners = [
        (text.count("\n", 0, found.start()), found[1], [])
        for found in re.finditer(r"^# ={4,}\n# ([^:\n]+): .*\n# ={4,}$", text, re.M)
    ]
    assert 2 * len(banners) == len(re.findall(r"^# ={4,}$", text, re.M)), "a banner is malformed"
    for statement in ast.parse(text).body:
        above = [body for line, _, body in banners if line < statement.lineno]
        if above:
            above[-1].append(statement)
    return [(name, body) for _, name, body in banners]


def bound(nodes):
    """The names that these nodes bind in their own scope."""
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.ExceptHandler)):
            yield node.name
        if not isinstance(node, SCOPES):
            yield from bound(ast.iter_child_nodes(node))


def used(node, outer=frozenset(), members=frozenset()):
    """Each global name that a node reads, and each `name.attribute`, with its line."""
    if isinstance(node, ast.ClassDef):
        members = frozenset(bound(node.body))
    elif isinstance(node, SCOPES):
        outer, members = outer | set(bound(ast.iter_child_nodes(node))), frozenset()
    if isinstance(node, ast.Name) and node.id not in outer | members:
        yield node.id, node.lineno
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        yield f"{node.value.id}.{node.attr}", node.lineno
    for child in ast.iter_child_nodes(node):
        yield from used(child, outer, members)


def breaches(text):
    found, may_print = [], False
    parts = sections(text)
    for number, (section, body) in enumerate(parts):
        may_print = may_print or section.startswith("Reports")
        barred = {name for _, later in parts[number + 1 :] for name in bound(later)}
        if section != "Connectors":
            barred |= {"subprocess", "os.system", "os.popen"}
        if not may_print:
            barred |= {"print", "sys.exit"}
        found += [
            f"{section} names {name} on line {line}"
            for statement in body
            for name, line in used(statement)
            if name in barred
        ]
    return found


def test_each_section_keeps_to_its_place():
    assert [name for name, _ in sections(TEXT)][:3] == ["Basics", "Documents", "Connectors"]
    assert breaches(TEXT) == []


def test_breaches_are_noticed():
    text = (
        "# ====\n# Basics: a\n# ====\ndef f(x: Late, shadow):\n"
        "    print(subprocess, shadow); sys.exit()\n"
        "# ====\n# Reports: b\n# ====\nclass Late: pass\nshadow = print(f)\n"
    )
    names = [each.split()[2] for each in breaches(text)]
    assert names == ["Late", "print", "subprocess", "sys.exit"]


def is_standard(name):
    if hasattr(sys, "stdlib_module_names"):
        return name in sys.stdlib_module_names
    origin = importlib.util.find_spec(name).origin
    return origin in ("built-in", "frozen") or (
        origin.startswith(sysconfig.get_path("stdlib")) and "-packages" not in origin
    )


def test_every_import_is_standard_library():
    names = set()
    for node in ast.walk(ast.parse(TEXT)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.module != "subprocess", "it would hide who starts processes"
            names.add(node.module)
    assert names and [name for name in names if not is_standard(name.partition(".")[0])] == []
