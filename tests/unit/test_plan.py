"""Fragments, their linking, and the validation of graphs."""

from pathlib import Path

import pytest

import kubexm as k

A, B, C = HOSTS = [
    k.Host(name, roles=frozenset([role]))
    for name, role in (("a", "plane"), ("b", "worker"), ("c", "worker"))
]


def context():
    return k.RuntimeBuilder(None, HOSTS, Path("unused")).offline().task_context()


def one(name, hosts=HOSTS, step=None, required=None, **options):
    return k.Task(
        name, lambda c, plan: plan.each_host(hosts, step or k.Step("s"), **options), required
    )


def edges(*modules):
    graph = k.Pipeline("test", *modules).plan(context())
    return {node.id: (node.dependencies, sorted(node.host_dependencies)) for node in graph.nodes}


def node(name, *parents, hosts=(A,), **options):
    return k.ExecutionNode(name, k.Step(name), hosts, list(parents), **options)


def test_a_chain_has_one_entry_one_exit_and_unique_ids():
    plan = k.FragmentBuilder("t")
    assert plan.each_host([], k.Step("nobody")) == plan.each_host(HOSTS, None) == []
    assert plan.each_host(HOSTS, k.Step("Do it"), None, k.Step("do it")) == ["t.do-it.2"]
    assert (plan.fragment.entry_nodes, plan.fragment.exit_nodes) == (["t.do-it"], ["t.do-it.2"])
    assert [each.host_dependencies for each in plan.fragment.nodes] == [[], ["t.do-it"]]


def test_chains_on_other_hosts_are_independent_and_both_are_exits():
    @k.task()
    def two_ways(c, plan):
        plan.each_host(c.hosts("plane"), k.Step("x"))
        plan.each_host(c.hosts("worker"), k.Step("y"))

    assert edges(k.Module("m", one("first"), two_ways, one("last", [A], after=[two_ways]))) == {
        "first.s": ([], []),
        "two-ways.x": ([], ["first.s"]),
        "two-ways.y": ([], ["first.s"]),
        "last.s": (["two-ways.x", "two-ways.y"], []),
    }


def test_empty_tasks_and_modules_pass_ordering_through():
    off = one("off", required=lambda c: False)
    found = edges(
        k.Module("m", one("first"), off, one("none", [])),
        k.Module("empty", needs=["m"]),
        k.Module("n", one("last"), needs=["empty"]),
    )
    assert found == {"first.s": ([], []), "last.s": ([], ["first.s"])}


def test_an_edge_passes_to_the_nearest_ancestor_with_the_host():
    found = edges(
        k.Module("m", one("all"), one("ab", [A, B]), one("a", [A]), one("b", [B]), one("end"))
    )
    assert found["b.s"] == ([], ["ab.s"])
    assert {"a.s", "b.s", "all.s"} <= set(found["end.s"][1])


def test_modules_link_by_their_needs_not_in_a_line():
    found = edges(
        k.Module("x", one("x")), k.Module("y", one("y")), k.Module("z", one("z"), needs=["x", "y"])
    )
    assert (found["y.s"], found["z.s"]) == (([], []), ([], ["x.s", "y.s"]))


def test_a_settled_barrier_keeps_the_hosts_own_edge():
    first = one("first")
    found = edges(k.Module("m", first, one("then", after_settled=[first])))
    assert found["then.s"] == (["first.s"], ["first.s"])


@pytest.mark.parametrize(
    ("scope", "expected"), [("pipeline", (["give.s"], [])), ("host", ([], ["give.s"]))]
)
def test_a_handle_orders_its_users(scope, expected):
    handle = k.Handle("token", scope)
    found = edges(
        k.Module("x", one("use", step=k.Step("s", needs=[handle]))),
        k.Module("y", one("give", step=k.Step("s", gives=handle))),
    )
    assert found["use.s"] == expected


def test_mistakes_in_a_pipeline_are_named():
    with pytest.raises(k.GraphError, match="needs the token, which no step gives"):
        edges(k.Module("m", one("use", step=k.Step("s", needs=[k.Handle("token")]))))
    with pytest.raises(k.GraphError, match="m needs later"):
        edges(k.Module("m", needs=["later"]), k.Module("later"))
    with pytest.raises(k.GraphError, match="twice"):
        edges(k.Module("m", *[one("t")] * 2))


ROLLING = k.Rolling()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("x"), node("x")], "two nodes have the ID x"),
        ([node("x", "y")], "x depends on y, which is not"),
        ([node("x", host_dependencies=["y"])], "x depends on y, which is not"),
        ([node("x", hosts=[])], "at least one host"),
        ([node("x", hosts=[A, A])], "each host once"),
        ([node("x", "x")], "cycle: x -> x$"),
        (
            [node("tail", "x"), node("x", "z"), node("y", host_dependencies=["x"]), node("z", "y")],
            "cycle: x -> y -> z -> x$",
        ),
        ([node("x", rolling=ROLLING), node("y", "x", rolling=ROLLING)], "its own rolling chain"),
    ],
)
def test_validate_rejects(nodes, message):
    with pytest.raises(k.GraphError, match=message):
        k.ExecutionGraph("g", nodes).validate()


def test_a_long_cycle_needs_no_recursion():
    nodes = [node(str(n), str((n + 1) % 10_000)) for n in range(10_000)]
    with pytest.raises(k.GraphError, match="cycle: 0 -> 9999 -> "):
        k.ExecutionGraph("g", nodes).validate()


def test_graph_json():
    module = k.Module("m", one("x", [A]), one("y", [A], k.Step("s", expands=True)))
    common = {"name": "m: s", "stepName": "s", "hosts": ["a"], "dependencies": []}
    assert k.Pipeline("p", module).plan(context()).to_json() == {
        "name": "p",
        "nodes": {
            "x.s": {**common, "hostDependencies": []},
            "y.s": {**common, "hostDependencies": ["x.s"], "expands": True},
        },
    }


def planned(*tasks):
    runtime = k.RuntimeBuilder(None, [k.Host("a")], Path("unused")).offline()
    return k.Pipeline("p", k.Module("m", *tasks)).plan(runtime.task_context())


def one_step(name, after=(), **options):
    step = k.Command("Do it", "true", **options)
    return k.Task(name, lambda c, plan: plan.each_host(c.hosts(), step, after=after))


def test_waiting_for_a_task_that_is_not_listed_warns_unless_that_is_meant():
    first = one_step("first")
    with pytest.warns(UserWarning, match=r"second\.do-it is to run after the task first") as seen:
        planned(one_step("second", [first]))
    assert seen[0].filename == __file__
    second = one_step("second", [first.if_listed()])
    assert planned(second).nodes[0].dependencies == []
    assert planned(first, second).nodes[1].dependencies == ["first.do-it"]


def test_ids_are_slugs_of_names_unless_they_are_given():
    def write_banner(c, plan):
        plan.each_host(c.hosts(), k.File("/a/b.c", ""), k.File("/a", "", name="Say so"))

    graph = planned(k.task()(write_banner), k.task(id="x")(write_banner), one_step("t", id="own"))
    assert [node.id for node in graph.nodes] == [
        *("write-banner.write-b-c", "write-banner.say-so", "x.write-b-c", "x.say-so", "t.own")
    ]
    with pytest.raises(k.KubexmError, match="is not lower-case words"):
        k.Command("name", "true", id="../a")


def test_a_subclass_may_rename_itself_and_have_an_id_of_its_own():
    class Own(k.Step):
        def __init__(self):
            super().__init__("first")
            self.name, self.id = "Real name", "ns/web"

    graph = planned(k.Task("t", lambda c, plan: plan.each_host(c.hosts(), Own())))
    assert graph.nodes[0].id == "t.real-name"
