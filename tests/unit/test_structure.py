"""The module reads from top to bottom, and keeps each concern in its section."""

import ast
import importlib.util
import re
import sys
import sysconfig
from collections import Counter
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
    assert [name for name, _ in sections(TEXT)][:3] == ["Basics", "Documents", "Scripts"]
    assert breaches(TEXT) == []


def test_breaches_are_noticed():
    text = (
        "# ====\n# Basics: a\n# ====\ndef f(x: Late, shadow):\n"
        "    print(subprocess, shadow); sys.exit()\n"
        "# ====\n# Reports: b\n# ====\nclass Late: pass\nshadow = print(f)\n"
    )
    names = [each.split()[2] for each in breaches(text)]
    assert names == ["Late", "print", "subprocess", "sys.exit"]


def test_the_docstring_lists_the_sections_in_order():
    listed = " ".join(f"{line}," for line in kubexm.__doc__.splitlines() if line.startswith(" "))
    assert re.findall(r"\w[\w -]*\w", listed) == [name for name, _ in sections(TEXT)]


def nodes_by_section(text, outside=()):
    for section, body in sections(text):
        if section not in outside:
            for statement in body:
                yield from ((section, node) for node in ast.walk(statement))


def called(node, *names):
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") in names


def choices(text):
    """Where etcd.type, network.plugin or the balancer decides anything, by its value or class."""
    settings = ("plugin", "balancer", "internal_loadbalancer", "external_loadbalancer")
    components = {
        name
        for name, value in vars(kubexm).items()
        if isinstance(value, type) and issubclass(value, kubexm.Component)
    }
    recorded, deciding = set(), ("Cluster file", "Dialects", "Rules", "Installation")
    for section, node in nodes_by_section(text, outside=deciding):
        if getattr(node, "name", "") == "fixed_settings":  # it only writes them down
            recorded.update(ast.walk(node))
        if isinstance(node, ast.Attribute) and node not in recorded:
            owner = getattr(node.value, "attr", None) or getattr(node.value, "id", "")
            is_component = (owner, node.attr) == ("install", "balancer")
            if (node.attr in settings and not is_component) or (owner, node.attr) == (
                "etcd",
                "type",
            ):
                yield f"{section} reads {node.attr} on line {node.lineno}"
        if called(node, "isinstance") and getattr(node.args[1], "id", "") in components:
            yield f"{section} tests for {node.args[1].id} on line {node.lineno}"


def test_one_table_maps_a_setting_to_its_class():
    assert list(choices(TEXT)) == []
    text = (
        "# ====\n# Create: a\n# ====\n"
        "spec.etcd.type == 1; network.plugin; endpoint.balancer; isinstance(x, Bridge)\n"
    )
    assert len(list(choices(text))) == 4


def test_scripts_are_named_constants():
    """Below the generic sections, no function makes shell code out of text."""
    generic = [name for name, _ in sections(TEXT)]
    generic = generic[: generic.index("Steps")]
    for section, function in nodes_by_section(TEXT):
        if isinstance(function, (ast.FunctionDef, ast.Lambda)):
            for node in ast.walk(function):
                assert section in generic or not called(node, "Script"), node.lineno
                is_inline = called(node, "sh") and isinstance(
                    node.args[0], (ast.Constant, ast.JoinedStr)
                )
                assert not is_inline, node.lineno


def test_only_node_maintenance_rolls():
    rolling = {section for section, node in nodes_by_section(TEXT) if called(node, "Rolling")}
    assert rolling == {"Node maintenance"}


def borrowings(text):
    """Where one command's section names what another defines."""
    parts = sections(text)
    names = [name for name, _ in parts]
    commands = parts[names.index("Operations") + 1 : names.index("Reports")]
    owners = {name: section for section, body in commands for name in bound(body)}
    return [
        f"{section} names {name} of {owners[name]}"
        for section, body in commands
        for statement in body
        for name, _ in used(statement)
        if owners.get(name, section) != section
    ]


def test_no_command_uses_the_section_of_another():
    assert borrowings(TEXT) == []
    code = {"Operations": "a = 1", "Reboot": "b = a", "Stop": "c = a, b", "Reports": "d = c"}
    text = "".join(f"# ====\n# {name}: x\n# ====\n{line}\n" for name, line in code.items())
    assert borrowings(text) == ["Stop names b of Reboot"]


def test_each_command_is_a_section_of_its_own():
    found = {name: section for section, body in sections(TEXT) for name in bound(body)}
    commands = [kind for kind in kubexm.OPERATIONS if kind is not kubexm.AddNodes]  # a Create
    homes = [found[kind.__name__] for kind in commands]
    order = [name for name, _ in sections(TEXT)]
    assert sorted(homes) == sorted(order[order.index("Operations") + 1 : order.index("Reports")])


def test_the_commands_that_apply_the_file_list_no_task_twice_between_them():
    listed = [task for module in kubexm.SHARED_MODULES for task in module.tasks]
    shared = list(listed)
    for kind in (kubexm.Create, kubexm.Upgrade, kubexm.Restore, kubexm.RemoveNode):
        modules, without = kind.pipeline.modules, kind.pipeline.without
        own = [each for each in modules if isinstance(each, kubexm.OwnModule)]
        rest = [task for each in modules if each not in own for task in each.tasks]
        assert rest == [task for task in shared if task not in without], kind.name
        assert set(without) <= set(shared), kind.name
        listed += [task for module in own for task in module.tasks]
    assert [name for name, count in Counter(t.name for t in listed).items() if count > 1] == []


def commit_ids(text):
    """Short or whole ones. The lengths between are those of the OIDs in certificates."""
    words = re.findall(r"\b(?:[0-9a-f]{7,12}|[0-9a-f]{40})\b", text)
    return [word for word in words if not (word.isdigit() or word.isalpha() or word == "ed25519")]


def test_no_commit_id_is_in_the_module():
    assert commit_ids(TEXT) == []
    assert commit_ids("as 79db149's did, defaced by 1048576 bytes") == ["79db149"]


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
