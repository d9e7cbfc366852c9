"""kubexm as a library: write a banner on every host of a cluster file, then read it back.

PYTHONPATH=. python3 examples/custom_pipeline.py examples/cluster.json --dry-run
"""

import argparse
import shlex
import sys

from kubexm import (
    Call,
    Command,
    Engine,
    File,
    Handle,
    KubexmError,
    Module,
    Pipeline,
    ResourceConstraints,
    Status,
    load_cluster,
    task,
)

BANNER = Handle("banner", scope="host")  # each host has its own value, and waits only for itself


def banner_pipeline(path):
    def banner(c):
        # The step's cache serves all the hosts of this one step.
        count = c.cache("step").remember("count", lambda: len(c.config.hosts))
        return f"{c.host.name} belongs to the cluster {c.config.name}, as one of {count}\n"

    def keep_copy(c):
        (c.host_dir / "motd").write_text(c.get(BANNER))
        # The module's cache is shared by its Tasks, here with `compare`.
        c.cache("module").remember("kernels", dict)[c.host.name] = c.facts.kernel

    def compare(c):
        for name, kernel in sorted(c.cache("module").get("kernels").items()):
            remark = ", as this machine does" if kernel == c.facts.kernel else ""
            print(f"{name} runs {kernel}{remark}")

    @task(id="banner")
    def write_banner(c, plan):
        two_at_once = ResourceConstraints(hosts_at_once=2)
        plan.each_host(
            c.hosts(),
            # File compares before it writes, so a second run changes nothing.
            File(path, banner, name="write the banner", id="write", limits=two_at_once),
            Command("read it back", f"cat {shlex.quote(path)}", gives=BANNER),
            Call("keep a copy here", keep_copy, needs=[BANNER]),
        )

    @task()
    def report(c, plan):
        step = Call("compare the kernels", compare, changes=False)
        plan.each_host([c.control_node], step, after=[write_banner])

    return Pipeline("banner", Module("banner", write_banner, report))


def run(builder, pipeline, dry_run):
    with builder.offline() if dry_run else builder.build() as runtime:
        return Engine().execute(runtime, pipeline.plan(runtime.task_context()), dry_run)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--dry-run", action="store_true")
    args = parser.parse_args()
    cluster = load_cluster(args.file)
    if not args.dry_run:
        cluster.resolve_secrets()
    result = run(cluster.runtime_builder(), banner_pipeline("/etc/motd"), args.dry_run)
    for node in result.node_results.values():
        hosts = ", ".join(node.host_results)
        print(f"{node.node_name}: {node.status.value} on {hosts} {node.message}".rstrip())
    return 1 if result.status is Status.FAILED else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KubexmError as error:
        sys.exit(str(error))
