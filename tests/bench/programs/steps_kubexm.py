"""The small steps through the library."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Callable

import kubexm as k

from . import work


def small_steps() -> list[k.Step]:
    return [
        *(k.File(path, text) for path, text in work.FILES.items()),
        *(k.Command("run it", script, unless=guard) for guard, script in work.COMMANDS.items()),
    ]


def access_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("key", type=Path)
    parser.add_argument("known_hosts", type=Path)
    parser.add_argument("addresses", nargs="+")
    parser.add_argument("--jump", metavar="ADDRESS")
    return parser


def execute(
    args: argparse.Namespace, declare: Callable[[k.TaskContext[None], k.FragmentBuilder], None]
) -> None:
    jump = k.Login(args.jump, "root", private_key_path=args.key) if args.jump else None
    hosts = [
        k.Host(address, k.Login(address, "root", private_key_path=args.key, jump=jump))
        for address in args.addresses
    ]
    pipeline = k.Pipeline("bench", k.Module("bench", k.Task("work", declare)))
    with k.RuntimeBuilder(
        None, hosts, Path("work").resolve(), known_hosts=args.known_hosts, strict_host_keys=True
    ).build() as runtime:
        result = k.Engine().execute(runtime, pipeline.plan(runtime.task_context()))
    if result.status is not k.Status.SUCCESS:
        raise SystemExit(
            "\n".join(
                f"{node.node_name}: {node.message}"
                for node in result.node_results.values()
                if node.message
            )
        )


def declare_steps(c: k.TaskContext[None], plan: k.FragmentBuilder) -> None:
    plan.each_host(c.hosts(), *small_steps())


if __name__ == "__main__":
    execute(access_parser().parse_args(), declare_steps)
