"""Commands prepared against states that a test makes up."""

import json
from dataclasses import replace
from pathlib import Path

import kubexm
from kubexm import HostState

ROLES = {"a": "master", "b": "master", "c": "master", "w": "worker"}


def write_cluster(folder, roles=ROLES, **spec):
    hosts = [
        {"name": name, "address": f"192.0.2.{number}", "roles": role}
        for number, (name, role) in enumerate(roles.items(), 1)
    ]
    document = {"metadata": {"name": "demo"}, "spec": {"hosts": hosts, **spec}}
    (folder / "c.json").write_text(json.dumps(document))
    return kubexm.load_cluster(folder / "c.json")


def running(cluster, **changes):
    """The states of a healthy v1.33.4, but for the fields given by host name."""
    fixed = kubexm.Installation(kubexm.make_model(cluster, {})).fixed_settings
    states = {}
    for host in cluster.hosts:
        state = HostState.assumed(cluster, host, "v1.33.4")
        record = replace(state.record, fixed=fixed)
        states[host.name] = replace(state, record=record, **changes.get(host.name, {}))
    return states


def records_of(daemons, host):
    """A host's records once these daemons have come up on it, with the facts of a dry run."""
    signatures = {}
    for daemon in daemons:
        files = dict.fromkeys(daemon.generated, "644 generated")
        for file in daemon.files:
            files[file.path] = f"{file.mode:o} {kubexm.digest_of(file.text(host, kubexm.Facts()))}"
        signatures.update(files)
        if daemon.settings:
            files["/settings"] = f"644 {kubexm.digest_of(daemon.settings)}"
        signatures.update({daemon.name + path: each for path, each in files.items()})
    return kubexm.DaemonRecords(kubexm.DAEMONS_FORMAT, signatures)


def with_records(cluster, states):
    """The states, with every daemon recorded as the cluster's file has it."""
    install = prepare("create", cluster, states)

    def records(host):
        return records_of((each for part in install.on(host) for each in part.daemons(host)), host)

    return {h.name: replace(states[h.name], daemons=records(h)) for h in cluster.hosts}


def prepare(*arguments, **options):
    return _prepared(*arguments, **options)[1].config


def planned(*arguments, **options):
    """The nodes of the command's graph, by ID."""
    operation, runtime = _prepared(*arguments, **options)
    return {node.id: node for node in operation.pipeline.plan(runtime.task_context()).nodes}


def _prepared(command, cluster, states, version="v1.33.4", down="", backup=None, **options):
    runtime = cluster.runtime_builder().offline()
    runtime.failures.update(dict.fromkeys(down, kubexm.Unreachable("no answer")))
    states = {h.name: states.get(h.name, HostState()) for h in cluster.hosts if h.name not in down}
    kind = next(kind for kind in kubexm.OPERATIONS if kind.name == command)
    if command == "restore":
        options.setdefault("archive", Path("backup.tar"))
    operation = kind(cluster, kubexm.OperationOptions(**options))
    operation.backup = backup
    model = kubexm.make_model(cluster, states, None, version)
    return operation, kubexm.prepare_operation(operation, model, runtime)


def names(hosts):
    return [host.name for host in hosts]


def placed(nodes):
    """The hosts of each node, as one text."""
    return {id: " ".join(names(node.hosts)) for id, node in nodes.items()}
