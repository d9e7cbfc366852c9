"""What kubexm's scripts do to a make-believe host. No shell ever sees them.

`sh` and `sh_lines` are recorded, so a script is known by its template and by the values that were
filled in. A method of Shell that has a template's name, in lower case, stands for that template.
Any other script fails the test, with the name of the method to write. So these hosts show what
kubexm asks for and in which order. Whether a template's own shell code is right, they cannot show.
"""

import fnmatch
import hashlib
import json
import re

import kubexm

from . import hosts_programs as programs
from .hosts_cluster_scripts import ClusterScripts
from .hosts_state import (
    APPLIED,
    BAD,
    BIN,
    DAEMONS,
    UNITS,
    Failed,
    require,
)

# A script in a table has the table's name, unless it has one of its own.
NAMES = {
    script: name.strip("_").lower()
    for name, value in sorted(vars(kubexm).items(), key=lambda each: isinstance(each[1], str))
    for script in (value.values() if name.isupper() and isinstance(value, dict) else [value])
    if isinstance(script, kubexm.Script)
}
# Scripts that succeed and print nothing, since they are about something that is not modelled.
_IDLE = """record_folders swap_is_off with_argument reunite_cgroups forget_other_policies
    needs_no_policy_module swap_is_allowed
    drop_pause_flag import_images unpin_image prints_nothing is_of_this_boot write_patch
    drop_kubeadm_backups mark_all_unproved try_containerd_config validate_text end_bootstrap
    state_is_private bridge_fits haproxy_needs_no_pin kube_vip_is_current sync_enabled_units
    stop_containers erase_snapshots erase_earlier_data if_possible list_starts drop_self_signed
    define_connect kube_proxy_logs haproxy_logs etcd_pod_logs with_output_and_errors
    issue_kubeconfigs"""
IDLE = frozenset(_IDLE.split())
_made, _sh, _sh_lines = {}, kubexm.sh, kubexm.sh_lines


def recording_sh(template, /, **values):
    script = _sh(template, **values)
    _made.setdefault(script, (template, values))
    return script


def recording_sh_lines(*scripts, separator="\n"):
    script, parts = _sh_lines(*scripts, separator=separator), list(filter(None, scripts))
    if parts[1:]:
        _made.setdefault(script, (None, parts))
    return script


def digest(text):
    return hashlib.sha256(kubexm.to_bytes(text)).hexdigest()


def list_daemons(machine):
    """Print what LIST_DAEMONS does."""
    if not machine.has(DAEMONS):
        return ""
    lines = [f"format {machine.read(f'{DAEMONS}/format')}"]
    for path in machine.below(DAEMONS):
        name, _, rest = path[len(DAEMONS) + 1 :].partition("/")
        if name.endswith(".previous") and rest == "paths":
            lines.append(f"unfinished {name[:-9]}")
        if "." in name or not rest:
            continue
        for shown, real in [(f"{name}/{rest}", path), (f"/{rest}", f"/{rest}")]:
            if real in machine.files:
                text, mode = machine.files[real]
                lines += [f"mode {mode:o} {shown}", f"{digest(text)}  {shown}"]
        if rest == "running":
            unit, started = json.loads(machine.read(path))
            if any(machine.read(program) != text for program, text in started.items()):
                lines.append(f"replaced {name}")
            if unit != "-" and not (unit in machine.running and unit in machine.enabled):
                lines.append(f"down {name}")
    return "\n".join(lines)


class Shell(ClusterScripts):
    """One script on one machine. Its methods return what they print, and raise Failed."""

    def __init__(self, machine, fed=b""):
        self.m, self.world, self.fed, self.on_exit = machine, machine.world, fed, None
        self.record = self.before = self.stdin = self.joining = self.namespace = ""

    def run(self, script):
        if not script:
            return ""
        template, values = _made.get(script, (script, {}))
        if template is None:
            return "".join(map(self.run, values))
        name = NAMES.get(template, "")
        if name in IDLE:
            return ""
        if not hasattr(self, name):
            programs.unknown(f"the template {name.upper()}," if name else "the script", script)
        return getattr(self, name)(**values) or ""

    def succeeds(self, script):
        try:
            self.run(script)
        except Failed:
            return False
        return True

    # Glue.

    def words(self, words):
        if words[-1] == "--version":
            return self.m.read(words[0])
        if words[0] not in programs.PROGRAMS:
            programs.unknown(*words)
        return programs.PROGRAMS[words[0]](self.m, *words[1:])

    def with_pod_functions(self, script):
        return self.run(script)

    def subshell(self, script):
        outer, self.on_exit = self.on_exit, []
        try:
            return self.run(script)
        finally:
            units, self.on_exit = self.on_exit, outer
            for unit in units:
                self.m.start(unit)

    def print(self, text):
        return text

    def pipe(self, producer, consumer):
        self.stdin = self.run(producer)
        try:
            return self.words(consumer) if isinstance(consumer, list) else self.run(consumer)
        finally:
            self.stdin = ""

    def kubectl(self, arguments, **_):
        return programs.kubectl(self.m, list(arguments), self.stdin, self.namespace)

    def etcdctl(self, endpoints, arguments, **_):
        return programs.etcdctl(self.m, endpoints, *arguments)

    def exists(self, path):
        require(self.m.has(path))

    def print_files(self, paths):
        return "".join(f"==> {path}\n{programs.cat(self.m, path)}" for path in paths)

    def has_digest(self, path, **values):
        require(digest(self.m.read(path) or "") == values["digest"])

    def name_if_outdated(self, path, mode, number, has_digest, **_):
        _, present = self.m.files.get(path, ("", 0))
        return "" if f"{present:o}" == mode and self.succeeds(has_digest) else f"{number}\n"

    def write_marker(self, name, digest):
        self.m.write(f"{APPLIED}/{name}", digest)

    def has_marker(self, name, digest):
        require(self.m.read(f"{APPLIED}/{name}") == digest)

    def journal(self, unit, **_):
        return f"{unit}: unknown field {BAD}" if unit in self.m.crashed else ""

    def kubelet_errors(self):
        return "\n".join(map(self.journal, self.m.crashed))

    control_plane_logs = etcd_journal = kubelet_errors

    # The daemons' records.

    def list_daemons(self):
        return list_daemons(self.m)

    def with_record(self, name, format, script):
        self.record, self.before = f"{DAEMONS}/{name}", f"{DAEMONS}/{name}.previous"
        self.m.write(f"{DAEMONS}/format", format)
        return self.run(script)

    def begin_change(self, paths):
        kept = self._paths_of_before()
        new = [path for path in paths if path not in kept]
        for path in new:
            self.m.put(self.before + path, self.m.files.get(path))
        self.m.write(f"{self.before}/paths", "\n".join([*kept, *new]))

    def _paths_of_before(self):
        return (self.m.read(f"{self.before}/paths") or "").split()

    def record_daemon(self, paths, settings, unit, programs):
        self.m.keep(self.record, paths)
        if settings:
            self.m.write(f"{self.record}/settings", settings)
        started = {path: self.m.read(path) for path in programs}
        self.m.write(f"{self.record}/running", json.dumps([unit, started]))
        self.m.remove(self.before, f"{self.record}.failed")

    def forget_daemon(self):
        self.m.remove(self.record, self.before, f"{self.record}.failed")

    def remove_dropped_files(self, paths):
        recorded = [path[len(self.record) :] for path in self.m.below(self.record)]
        added = [path for path in self._paths_of_before() if not self.m.has(self.before + path)]
        self.m.remove(*(p for p in [*recorded, *added] if p.count("/") > 1 and p not in paths))

    def take_back(self, restart, stop):
        if not self.m.has(self.before):
            return
        paths = self._paths_of_before()
        self.m.keep(f"{self.record}.failed", paths)
        for path in paths:
            self.m.put(path, self.m.files.get(self.before + path))
        self.run(restart if self.m.has(self.record) else stop)
        self.m.remove(self.before)

    def install_staged(self, names, folder):
        for name in names:
            if entry := self.m.files.get(f"{folder}/{name}"):
                self.m.put(f"{BIN}/{name}", entry)
                self.m.remove(f"{folder}/{name}")

    def list_our_files(self, paths):
        return " ".join(filter(self.m.has, paths))

    def print_version(self, path, **_):
        return self.m.read(path)

    def remove_staging_dirs(self):
        programs.rm(self.m, f"{BIN}/.kubexm-*")

    # Units.

    def restart_unit(self, unit, **_):
        self.m.enabled.add(unit)
        programs.systemctl(self.m, "restart", unit)

    def stop_timer(self, unit):
        self.m.enabled.discard(unit)
        self.m.stop(unit)

    def service_digest(self, files):
        return digest(str([self.m.read(path) for path in files]))

    def service_state(self, unit, set_digest, stamp, **_):
        said = {
            "ActiveState=active": unit in self.m.running,
            "UnitFileState=enabled": unit in self.m.enabled,
            "current": self.m.read(f"{APPLIED}/stamp-{stamp}") == self.run(set_digest),
        }
        return " ".join(filter(said.get, said))

    def start_service(self, unit, verb, set_digest, stamp, **_):
        self.m.enabled.add(unit)
        programs.systemctl(self.m, *verb, unit)
        self.m.write(f"{APPLIED}/stamp-{stamp}", self.run(set_digest))

    def await_kubelet(self, **_):
        require("kubelet" in self.m.running, "the kubelet keeps crashing")

    def listens_on(self, port):
        require(("haproxy" if int(port, 16) == 6443 else "kubelet") in self.m.running)

    def connect(self, address, port):
        require(self.world.answers_at(address, self.m))

    def name_if_blocked(self, address, port, name):
        return "" if self.world.at(address).running else f"{name}:{port}\n"

    # The host's own settings.

    def update_hosts(self):
        self.m.sync_hosts()

    def has_feature(self):
        pass

    def has_module(self, name):
        require(name in self.m.modules)

    def load_module(self, name, is_loaded):
        if not self.succeeds(is_loaded):
            self.m.modules.add(name)

    def sysctl_is(self, path, value):
        require(self.m.sysctls.get(path) == value)

    def set_sysctl(self, path, value, **_):
        self.m.sysctls[path] = value

    def each_dropped_sysctl(self, kept, if_dropped, **_):
        for path in self.m.sysctls.keys() - kept.split():
            require(NAMES.get(if_dropped) == "reset_sysctl")
            del self.m.sysctls[path]

    def set_time_zone(self, zone):
        self.m.write("/etc/localtime", zone)

    def debs_installed(self, names):
        require(all(self.m.has(f"/packages/{name}") for name in names))

    def install_packages(self, names):
        for name in names:
            self.m.write(f"/packages/{name}", "installed")

    rpms_installed = debs_installed

    def run_hook(self, text, **_):
        """A hook of these tests is `touch PATH`."""
        self.m.write(text.split()[1], "touched")

    def link_kubeconfig(self):
        self.m.write("/root/.kube/config")

    def add_etcd_user(self, data):
        self.m.write("/users/etcd", data)

    def etcd_owns_its_data(self, data):
        self.exists("/users/etcd")

    # Maintenance, power and removal.

    def begun_or_needless(self, has_begun, has_work):
        require(self.succeeds(has_begun) or not self.succeeds(has_work))

    def begin_maintenance(self, was, owner):
        path = f"{APPLIED}/node-upgrade"
        self.m.write(path, f"{self.m.read(path) or was} {owner}")

    def is_prepared(self, marker):
        self.exists(marker)

    def record_boot(self, marker):
        self.m.write(marker, str(self.m.boots))

    def has_rebooted(self, marker, **_):
        require(self.m.read(marker) not in (None, str(self.m.boots)))

    def reboot(self, has_rebooted, **_):
        if not self.succeeds(has_rebooted):
            self.m.reboot()

    def forget_reboot(self):
        programs.rm(self.m, f"{APPLIED}/reboot-*")

    def each_starting_unit(self, action):
        timers = fnmatch.filter(self.m.files, f"{UNITS}/kubexm-*.timer")
        units = [each for each in ("kubelet", "etcd") if self.m.has(f"{UNITS}/{each}.service")]
        for unit in [*(path.rpartition("/")[2] for path in timers), *units]:
            verbs = {"disable": True, "stop": unit != "etcd"}
            if NAMES[action] == "enable_unit":
                verbs = {"enable": True, "start": unit.endswith(".timer")}
            for verb in filter(verbs.get, verbs):
                programs.systemctl(self.m, verb, unit)

    def is_halted(self, is_marked):
        self.run(is_marked)

    def with_running(self, spared, script):
        def is_spared(pod):
            spec = f'sandbox-namespace":"kube-system" sandbox-name":"{pod}-{self.m.name}"'
            return re.search(spared, spec)

        pods = [name for name, each in self.m.running.items() if each.is_pod]
        for pod in [pod for pod in pods if not is_spared(pod)]:
            require(NAMES.get(script) != "none_runs")
            self.m.stop(pod)

    def remove_records(self):
        """The steps that undo the ledger are not modelled, so the last of them does it all."""
        self.m.wipe()


# These templates' names are Python's own words.
setattr(Shell, "await", lambda self, condition: self.run(condition))
setattr(Shell, "not", lambda self, condition: require(not self.succeeds(condition)))
