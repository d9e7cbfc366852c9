"""Work in the shape of a create, with per-host edges or with a barrier after every step."""

from __future__ import annotations

from functools import partial

import kubexm as k

from .steps_kubexm import access_parser, execute, small_steps
from .work import FOLDER


def declare(c: k.TaskContext[None], plan: k.FragmentBuilder, barriers: bool) -> None:
    first, *others = c.hosts()
    upload = k.Upload("upload", {f"{FOLDER}/payload": k.Source.of("payload")})
    plan.each_host(c.hosts(), upload, *small_steps())
    initialized = plan.each_host(
        [first], k.Command("init", f"sleep 4; echo initialized >{FOLDER}/role")
    )
    plan.each_host(
        others, k.Command("join", f"sleep 1; echo joined >{FOLDER}/role"), after=initialized
    )
    if barriers:
        nodes = plan.fragment.nodes
        for before, node in zip(nodes, nodes[1:]):
            k.add_barrier(node, [before.id])


if __name__ == "__main__":
    parser = access_parser()
    order = parser.add_mutually_exclusive_group(required=True)
    order.add_argument("--edges", action="store_true")
    order.add_argument("--barriers", action="store_true")
    args = parser.parse_args()
    execute(args, partial(declare, barriers=args.barriers))
