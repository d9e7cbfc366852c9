"""kubexm as a library: write a banner on every host of a cluster file, then read it back.

PYTHONPATH=. python3 examples/custom_pipeline.py examples/cluster.json --dry-run
"""

import argparse
import shlex
import sys

from kubexm import Call, Engine, File, KubexmError, Module, Pipeline, Status, load_cluster, task


def banner_pipeline(path):
    def banner(c):
        return f"{c.host.name} ({c.facts.arch}) belongs to the cluster {c.config.name}\n"

    def show(c):
        print(c.runner.run(f"cat {shlex.quote(path)}"), end="")

    @task()
    def write_banner(c, plan):
        # File compares before it writes, so a second run changes nothing.
        plan.each_host(c.hosts(), File(path, banner), Call("show it", show, changes=False))

    return Pipeline("banner", Module("banner", write_banner))


def run(builder, pipeline):
    with builder.build() as runtime:
        return Engine().execute(runtime, pipeline.plan(runtime.task_context()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--dry-run", action="store_true")
    args = parser.parse_args()
    cluster, pipeline = load_cluster(args.file), banner_pipeline("/etc/motd")
    if args.dry_run:
        for node in pipeline.plan(cluster.runtime_builder().offline().task_context()).nodes:
            print(f"{node.name} on {', '.join(host.name for host in node.hosts)}")
        return 0
    cluster.resolve_secrets()
    result = run(cluster.runtime_builder(), pipeline)
    for node in result.node_results.values():
        print(f"{node.node_name}: {node.status.value} {node.message}")
    return 0 if result.status is Status.SUCCESS else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KubexmError as error:
        sys.exit(str(error))
