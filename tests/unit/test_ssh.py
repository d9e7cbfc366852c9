"""The SSH connector, against idle lab hosts.

Lab addresses mean the lab only inside its network namespace, so `on_bastion` runs the body of each
test there, by running this file as a script.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import kubexm as k
from lab import Lab
from lab.machine import call, wait_until

pytestmark = pytest.mark.lab

LAB = Lab("ssh")
PASSWORD = "lab-password"
LOCK = "/run/kubexm-test.lock"
HOSTILE = 'it\'s "$(touch /ran)" `touch /ran` \\n %s \u00e9\n\n'
NO_SFTP, FEW_SESSIONS, ONE_TRY = 2222, 2223, 2224
SET_UP = rf"""
echo "127.0.1.1 $(hostname)" >>/etc/hosts  # or each sudo waits for DNS
user() {{
  useradd -m -s /bin/sh $1; echo $1:{PASSWORD} | chpasswd
  cp -r /root/.ssh /home/$1/; chown -R $1 /home/$1/.ssh; printf "$2\n" >/etc/sudoers.d/$1
}}
user free 'free ALL=NOPASSWD: ALL'
user asked 'asked ALL=ALL'
user barred ''
user narrow 'narrow ALL=/bin/true'
user seated 'Defaults:seated requiretty\nseated ALL=NOPASSWD: ALL'
serve() {{
  systemd-run -qu ssh-$1 /usr/sbin/sshd -D -f /dev/null -p $1 -oUsePAM=yes -oPidFile=/run/$1.pid $2
  timeout 60 sh -c "until [ -e /run/$1.pid ]; do sleep 0.05; done"
}}
serve {NO_SFTP}; serve {FEW_SESSIONS} -oMaxSessions=1; serve {ONE_TRY} -oMaxAuthTries=1
"""
BODIES = {}


@pytest.fixture(scope="module")
def lab():
    with LAB:
        LAB.up(2)
        for name in ("node1", "node2"):
            LAB.sh(name, SET_UP)
        yield LAB


def script(body):
    BODIES[body.__name__] = body
    return body


def on_bastion(body):
    def test(lab, tmp_path):
        paths = os.pathsep.join([str(Path(k.__file__).parent), str(Path(__file__).parents[1])])
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "PYTHONPATH": paths,
            "LAB_HOME": str(lab.folder.parent.parent),
            "LC_ALL": "C.UTF-8",
        }
        done = lab.run(
            sys.executable, __file__, body.__name__, cwd=tmp_path, env=environment, timeout=400
        )
        assert done.returncode == 0, done.stdout + done.stderr

    script(body)
    return test


def host(name="node1", **login):
    if not login.keys() & {"password", "private_key"}:
        login.setdefault("private_key_path", LAB.key)
    for key in login.keys() & {"password", "private_key", "passphrase", "sudo_password"}:
        login[key] = k.Secret(login[key])
    return k.Host(name, k.Login(LAB.address(name), **{"timeout": 60, **login}))


def connect(*hosts, required=None, **options):
    options.setdefault("known_hosts", Path.cwd() / "known_hosts")
    return k.RuntimeBuilder(None, hosts, Path.cwd() / "work", **options).build(required)


@contextlib.contextmanager
def runner_on(target, **options):
    with connect(target, **options) as runtime:
        yield runtime.runner(target)


def who(target, **options):
    with runner_on(target, **options) as runner:
        return runner.run("id -un; hostname").split()


def failures(*hosts, **options):
    with pytest.raises(k.InitializationError) as caught:
        connect(*hosts, **options)
    return caught.value.failures


def refusal(target, **options):
    error = failures(target, **options)[target.name]
    assert isinstance(error, k.Refused), error
    return str(error)


def apply(runtime, step, **engine):
    target = runtime.hosts[0]
    graph = k.ExecutionGraph("test", [k.ExecutionNode("only", step, [target])])
    result = k.Engine(**engine).execute(runtime, graph)
    return result.node_results["only"].host_results[target.name]


def outcome(runtime, step):
    result = apply(runtime, step)
    assert result.status is k.Status.SUCCESS, result.message
    return "skipped" if result.skipped else "changed"


def processes(part="cmdline"):
    """Arguments or environments, of everything on the bastion's network."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (folder / "ns/net").samefile("/proc/self/ns/net"):
                found.append((folder / part).read_text(errors="replace"))
    return found


def nothing_is_left(directory):
    return wait_until(lambda: not any(str(directory) in each for each in processes()), 20)


def cut(name):
    """End the connections that the host's main sshd has accepted."""
    LAB.sh(name, "kill -9 $(ps -o pid= --ppid $(systemctl show -p MainPID --value ssh))", False)


def silence(name):
    """Drop the packets of the open connections, as a firewall that has forgotten them would."""
    LAB.sh(
        name,
        """for port in $(ss -Htn state established sport = :22 | sed 's/.*://'); do
        iptables -I INPUT -p tcp --sport $port -j DROP
        iptables -I OUTPUT -p tcp --dport $port -j DROP
    done""",
    )


@contextlib.contextmanager
def another_run(body):
    with subprocess.Popen(
        [sys.executable, __file__, body.__name__],
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def failed_logins(user):
    count = 0
    for name in ("node1", "node2"):
        journal = LAB.sh(name, "journalctl --sync; journalctl -t sshd -o cat")
        count += sum(
            line.startswith("Failed ")
            and f" for {user} " in line
            and not line.startswith(("Failed none", "Failed publickey"))
            for line in journal.splitlines()
        )
    return count


# Logging in.


@on_bastion
def test_key_login_gathers_facts_in_one_round_trip():
    with connect(host(), host("node2"), probes={"name": "hostname"}) as runtime:
        for name in ("node1", "node2"):
            found = runtime.connected[name]
            assert found.connector.round_trips == 1
            assert (found.facts.os, found.facts.package_manager) == ("debian", "apt-get")
            assert found.facts.addresses[f"{LAB.address(name)}/24"] == "eth0"
            assert found.facts.systemd and found.facts.probes == {"name": name}
        runner = runtime.connected["node1"].runner
        assert runner.attempt("echo out; echo err >&2; exit 255") == k.Reply(255, "out\n", "err")
        directory = runtime.pool._directory
    assert not directory.exists() and nothing_is_left(directory)


@on_bastion
def test_inline_key_is_gone_from_disk_after_the_handshake():
    target = host(private_key=LAB.key.read_text())
    with connect(target) as runtime:
        assert runtime.runner(target).run("id -un") == "root\n"
        files = [path for path in runtime.pool._directory.iterdir() if path.is_file()]
        assert not any("PRIVATE KEY" in path.read_text() for path in files)


@on_bastion
def test_key_with_a_passphrase_and_an_odd_path():
    key, phrase = Path.cwd() / "my 100% key", " it's a $(secret) \\ "
    call("install", "-m600", LAB.key, key)
    call("ssh-keygen", "-p", "-a1", "-P", "", "-N", phrase, "-f", key)
    assert who(host(private_key_path=key, passphrase=phrase)) == ["root", "node1"]
    assert "passphrase" in refusal(host(private_key_path=key, passphrase="not the one"))
    assert "login was refused" in refusal(host(private_key_path=key))
    key.chmod(0o644)
    assert "chmod 600" in refusal(host(private_key_path=key))


@on_bastion
def test_agent():
    os.environ["SSH_AUTH_SOCK"] = "agent"
    with subprocess.Popen(["ssh-agent", "-D", "-a", "agent"], stdout=subprocess.DEVNULL) as agent:
        try:
            assert wait_until(lambda: not LAB.run("ssh-add", LAB.key).returncode, 60)
            assert who(host(private_key_path=None)) == ["root", "node1"]
        finally:
            agent.kill()


@on_bastion
def test_the_users_config_is_honoured_but_cannot_break_the_framing():
    Path(".ssh").mkdir()
    Path(".ssh/config").write_text(
        f"Host {LAB.address('node1')}\n HostName {LAB.address('node2')}\n User free\n"
        f" Port {NO_SFTP}\n IdentityFile {LAB.key}\n RequestTTY force\n RemoteCommand false\n"
        " ControlMaster auto\n ControlPersist 600\n"
    )
    Path(".ssh/config").chmod(0o600)
    with runner_on(host(private_key_path=None)) as runner:
        assert runner.run("hostname; echo $SUDO_USER").split() == ["node2", "free"]


@on_bastion
def test_another_port():
    with runner_on(host(port=NO_SFTP)) as runner:
        assert runner.run("echo $SSH_CONNECTION").split()[-1] == str(NO_SFTP)


@on_bastion
def test_password_login_and_sudo_show_in_no_process_list():
    with runner_on(host(user="ops", password=PASSWORD)) as runner:
        assert runner.run("id -un; echo $SUDO_USER; cat") == "root\nops\n"
        there = runner.run(": planted-secret; ps axeww")
        here = "".join(processes() + processes("environ"))
        assert "ssh\0" in here and "sudo" in there
        assert not any(secret in here + there for secret in (PASSWORD, "planted-secret"))


@on_bastion
def test_nopasswd_sudo_never_gets_the_password():
    assert who(host(user="free")) == ["root", "node1"]
    with runner_on(host(user="free", sudo_password="touch /ran")) as runner:
        assert not runner.succeeds("test -e /ran")


@on_bastion
def test_each_refusal_of_sudo_names_its_fix():
    assert "Set sudoPassword" in refusal(host(user="asked"))
    assert "Remove `Defaults requiretty`" in refusal(host(user="seated"))
    for user in ("barred", "narrow"):
        assert "sudo for all commands" in refusal(host(user=user, sudo_password=PASSWORD))


@pytest.mark.long
@on_bastion
def test_a_wrong_sudo_password_is_tried_on_one_host():
    hosts = [host(name, user="asked", sudo_password="not-this") for name in ("node1", "node2")]
    said = sorted(map(str, failures(*hosts).values()))
    assert said[0].startswith("not tried") and said[1].startswith("the sudo password")


def costs_one_attempt(user, port):
    before = failed_logins(user)
    found = failures(*(host(n, user=user, port=port, password="wrong") for n in ("node1", "node2")))
    assert [isinstance(error, k.Refused) for error in found.values()] == [True, True]
    assert sum("not tried" in str(error) for error in found.values()) == 1, found
    assert failed_logins(user) - before == 1


@on_bastion
def test_a_wrong_shared_password_costs_one_attempt_in_all():
    costs_one_attempt("ops", 22)


@on_bastion
def test_so_it_does_where_sshd_hangs_up_after_one_attempt():
    costs_one_attempt("asked", ONE_TRY)


@on_bastion
def test_jump_host_with_its_own_credentials():
    jump = host("node2", user="ops", password=PASSWORD).login
    hosts = [host(jump=jump), k.Host("again", host(jump=jump, port=NO_SFTP).login)]
    with connect(*hosts) as runtime:
        for target in hosts:
            assert runtime.runner(target).run("echo $SSH_CLIENT").split()[0] == jump.address
        directory = runtime.pool._directory
    assert nothing_is_left(directory)
    stranger = host("node2", user="nobody").login
    assert refusal(host(jump=stranger)).startswith(f"jump host {jump.address}: the login was")


@on_bastion
def test_host_keys_are_recorded_and_a_changed_one_is_refused():
    known = Path.cwd() / "known hosts"
    assert "host key is not in" in refusal(host(), known_hosts=known, strict_host_keys=True)
    assert not known.exists()
    assert who(host(), known_hosts=known) == ["root", "node1"]
    assert who(host(), known_hosts=known, strict_host_keys=True) == ["root", "node1"]
    known.write_text(f"{LAB.address('node1')} {LAB.key.with_suffix('.pub').read_text()}")
    assert "host key has changed" in refusal(host(user="ops", password=PASSWORD), known_hosts=known)


@on_bastion
def test_the_sites_strict_host_key_checking_holds():
    known = Path.cwd() / "known_hosts"
    Path(".ssh").mkdir()
    Path(".ssh/config").write_text(f"Host {LAB.address('node1')}\n StrictHostKeyChecking yes\n")
    Path(".ssh/config").chmod(0o600)
    assert "StrictHostKeyChecking allows no new key" in refusal(host())
    assert not known.exists()
    assert who(host("node2")) == ["root", "node2"]


@on_bastion
def test_all_failures_come_in_one_error():
    good, closed = host(), k.Host("closed", host(port=2299).login)
    found = failures(good, host("node2", user="nobody"), host("node99", timeout=2), closed)
    assert {name: type(error) for name, error in found.items()} == {
        "node2": k.Refused,
        "node99": k.Unreachable,
        "closed": k.Unreachable,
    }
    assert "Connection refused" in str(found["closed"])
    with connect(good, closed, required=[good]) as runtime:
        assert runtime.task_context().hosts() == [good]


# Awkward hosts.


def uploads(runner, path):
    """Move files both ways, and say whether scp gave way to streaming."""
    Path("payload").write_bytes(os.urandom(3_000_000))
    source = k.Source.of("payload")
    runner.upload(source, path, 0o755)
    runner.write(path + ".txt", HOSTILE)
    assert runner.run(f"sha256sum <{path}") == f"{source.sha256}  -\n"
    assert runner.run(f"stat -c %a $(dirname {path}) {path}*").split() == ["755", "755", "644"]
    assert runner.read(path + ".txt") == HOSTILE and not runner.succeeds("test -e /ran")
    with open("back", "wb") as out:
        runner.download(path, out)
    assert k.Source.of("back").sha256 == source.sha256
    return runner.connector._scp_refused


@on_bastion
def test_files_go_by_scp_or_else_by_stream():
    with runner_on(host()) as runner:
        assert not uploads(runner, "/opt/copied/file")
    with runner_on(host(user="free")) as runner:
        assert uploads(runner, "/opt/streamed/file")


@pytest.fixture
def fish(lab):
    lab.install("node2", "fish")  # from outside: the bastion has no route to a mirror


@pytest.mark.long
@pytest.mark.usefixtures("fish")
@on_bastion
def test_fish_with_noisy_rc_files_a_tight_umask_and_no_sftp():
    LAB.sh(
        "node2",
        """useradd -m -s /usr/bin/fish -G sudo angler; echo angler:hooked | chpasswd
        useradd -o -u 0 -M -d /root -s /usr/bin/fish fishroot
        echo 'echo Welcome; printf oops >&2; umask 077; set -x LANG de_DE.UTF-8' \
            >/etc/fish/conf.d/noise.fish""",
    )
    with runner_on(host("node2", user="angler", password="hooked", port=NO_SFTP)) as runner:
        assert runner.attempt("umask") == k.Reply(0, "0022\n", "")
        assert uploads(runner, "/opt/fish/file")
    for port in (22, NO_SFTP):
        with runner_on(host("node2", user="fishroot", port=port)) as runner:
            uploads(runner, f"/opt/fish{port}/file")


@on_bastion
def test_low_max_sessions():
    meet = (
        "mkdir -p /run/meet; touch /run/meet/{}; until [ $(ls /run/meet | wc -l) = 3 ]; do "
        "sleep 0.1; done; echo met"
    )
    with runner_on(host(port=FEW_SESSIONS)) as runner, ThreadPoolExecutor(3) as threads:
        assert list(threads.map(runner.run, map(meet.format, range(3)))) == ["met\n"] * 3
        assert uploads(runner, "/opt/few/file")


# The lock, and broken connections.


@script
def hold_the_lock():
    with connect(host(), lock=LOCK) as runtime:
        print(runtime.pool._directory, flush=True)
        sys.stdin.read()


@on_bastion
def test_the_lock_names_its_holder_and_is_freed_by_a_kill():
    with another_run(hold_the_lock) as holder:
        directory = Path(holder.stdout.readline().strip())
        assert f"(pid {holder.pid}," in refusal(host(), lock=LOCK)
        assert who(host()) == ["root", "node1"]  # a run that only looks needs no lock
    assert who(host(), lock=LOCK) == ["root", "node1"]
    assert nothing_is_left(directory)
    shutil.rmtree(directory)


@pytest.mark.long
@on_bastion
def test_the_lock_is_freed_after_a_connection_falls_silent():
    with another_run(hold_the_lock) as holder:
        holder.stdout.readline()
        silence("node1")
        assert who(host(), lock=LOCK) == ["root", "node1"]
        holder.communicate()


@script
def work_on_after_a_pause():
    with connect(host(), host("node2"), lock=LOCK) as runtime:
        print("ready", flush=True)
        sys.stdin.readline()
        for target in runtime.hosts:
            try:
                print(runtime.runner(target).run("echo went on"), end="")
            except k.Locked as error:
                print(error)


def after_a_suspension(meanwhile):
    """What a run says that was stopped until its locks had lapsed."""
    with another_run(work_on_after_a_pause) as paused:
        paused.stdout.readline()
        paused.send_signal(signal.SIGSTOP)
        assert wait_until(lambda: LAB.sh("node1", f"flock -n {LOCK} echo free", False), 60)
        meanwhile()
        paused.send_signal(signal.SIGCONT)
        return paused.communicate("\n")[0].splitlines()


@pytest.mark.long
@on_bastion
def test_a_run_that_lost_its_lock_on_one_host_stops_on_all():
    said = after_a_suspension(lambda: who(host(), lock=LOCK))
    assert [line.startswith("this run lost its lock on node1") for line in said] == [True, True]
    assert f"(pid {os.getpid()}," in said[0]


@pytest.mark.long
@on_bastion
def test_a_run_whose_lock_nobody_took_goes_on():
    assert after_a_suspension(lambda: None) == ["went on", "went on"]


def survives(interrupt, folder):
    """A detached command that is under way when the connection breaks runs exactly once."""

    def break_it(connector):
        first = connector._anchor
        assert wait_until(lambda: LAB.sh("node1", f"cat {folder}/runs", False), 60)
        interrupt("node1")
        assert wait_until(lambda: connector._anchor not in (None, first), 120)
        LAB.sh("node1", f"touch {folder}/go")

    step = k.Command(
        "long",
        f"mkdir -p {folder}; cd {folder}; echo run >>runs\nuntil [ -e go ]; do sleep 0.1; done",
        detach=True,
        timeout=200,
    )
    with connect(host(), lock=LOCK) as runtime:
        threading.Thread(target=break_it, args=[runtime.connected["node1"].connector]).start()
        assert outcome(runtime, step) == "changed"
        assert LAB.sh("node1", f"cat {folder}/runs") == "run"
        assert LAB.sh("node1", f"flock -n {LOCK} true || echo held") == "held"


@on_bastion
def test_a_detached_command_survives_a_cut_and_the_lock_is_taken_again():
    survives(cut, "/run/cut")


@pytest.mark.long
@on_bastion
def test_a_detached_command_survives_a_silent_connection():
    survives(silence, "/run/silent")


@on_bastion
def test_a_step_looks_again_after_a_cut():
    step = k.Command("once", "echo run >>/run/once; sleep 100", unless="test -e /run/once")
    with connect(host()) as runtime:
        threading.Thread(
            target=lambda: (
                wait_until(lambda: LAB.sh("node1", "cat /run/once", False), 60) and cut("node1")
            )
        ).start()
        assert outcome(runtime, step) == "skipped"
    assert LAB.sh("node1", "cat /run/once") == "run"


@on_bastion
def test_a_new_run_waits_for_every_job_of_an_earlier_one():
    with runner_on(host("node2")) as runner:
        runner.start_job("a", "until [ -e /run/go ]; do sleep 0.1; done; touch /run/went", "1")
        runner.start_job("b", "true", "1")
    k.JOB_PATIENCE = 1
    recorder = k.Recorder(lambda event: LAB.sh("node2", "touch /run/go"))
    with connect(host("node2"), lock=LOCK, recorder=recorder, probes={"went": "ls /run/went"}) as r:
        assert r.connected["node2"].facts.probes["went"] == "/run/went"


@script
def run_until_interrupted():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with connect(host(jump=host("node2").login), lock=LOCK) as runtime:
        print(runtime.pool._directory, flush=True)
        print(apply(runtime, k.Command("wait", "echo yes >/run/waiting; sleep 300")).message)


@on_bastion
def test_ctrl_c_leaves_no_process_or_socket():
    with another_run(run_until_interrupted) as run:
        directory = Path(run.stdout.readline().strip())
        assert wait_until(lambda: LAB.sh("node1", "cat /run/waiting", False), 60)
        assert any(str(directory) in each for each in processes())
        run.send_signal(signal.SIGINT)
        assert run.stdout.read() == "interrupted\n" and run.wait(60) == 0
    assert not directory.exists() and nothing_is_left(directory)


# Steps that need a real system.


@on_bastion
def test_service_restarts_only_when_its_files_change():
    path = "/etc/systemd/system/demo.service"
    unit = "[Service]\nType=exec\nExecStart={}\n[Install]\nWantedBy=multi-user.target\n"
    service = k.Service("demo", restart_on=[path])
    with connect(host()) as runtime:
        runner = runtime.connected["node1"].runner
        for program in ("/bin/sleep 1000", "/bin/sleep 2000"):
            runner.write(path, unit.format(program))
            assert [outcome(runtime, service) for _ in range(2)] == ["changed", "skipped"]
            assert program in runner.run("ps -o args= $(systemctl show -p MainPID --value demo)")
        runner.run("systemctl stop demo")
        assert outcome(runtime, service) == "changed"
        runner.write(path, unit.format("/bin/absent"))
        result = apply(runtime, service)
        assert result.status is k.Status.FAILED and "demo.service" in result.message
        assert "unit demo" in runner.read(f"{k.STATE_DIR}/ledger").splitlines()


@on_bastion
def test_packages_come_from_the_hosts_own_source():
    LAB.sh(
        "node1",
        r"""mkdir -p /srv/repo/tiny/DEBIAN; cd /srv/repo; chmod -R 755 .
        printf 'Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: x\nDescription: x\n' \
            | tee Packages >tiny/DEBIAN/control
        dpkg-deb -b tiny tiny.deb
        printf 'Filename: ./tiny.deb\nSize: %s\nSHA256: %.64s\n' \
            $(wc -c <tiny.deb) "$(sha256sum tiny.deb)" >>Packages
        echo 'deb [trusted=yes] file:/srv/repo ./' >/etc/apt/sources.list""",
    )
    with connect(host()) as runtime:
        step = k.Packages(["sudo", "tiny"])
        # As unattended-upgrades would after a boot. dpkg takes the lock while a hook runs.
        LAB.sh(
            "node1",
            """mkdir -p /srv/slow/DEBIAN; cd /srv; sed s/tiny/slow/ repo/tiny/DEBIAN/control \\
                >slow/DEBIAN/control
            printf '#!/bin/sh\\ntouch /run/busy; sleep 3' >slow/DEBIAN/postinst; chmod -R 755 slow
            dpkg-deb -b slow slow.deb; systemd-run -q dpkg -i /srv/slow.deb
            until [ -e /run/busy ]; do sleep 0.1; done""",
        )
        assert [outcome(runtime, step) for _ in range(2)] == ["changed", "skipped"]
        assert "Unable to locate package absent" in apply(runtime, k.Packages(["absent"])).message


if __name__ == "__main__":
    assert Path("/proc/self/ns/net").samefile(f"/run/netns/kubexm-{LAB.name}"), "not in the lab"
    try:
        BODIES[sys.argv[1]]()
    except Exception as failure:
        report = traceback.TracebackException.from_exception(failure, capture_locals=True)
        sys.exit("".join(report.format()))
