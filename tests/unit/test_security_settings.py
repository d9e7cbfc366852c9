"""Reading and refusing `security`, the audit log, the control plane's files and a site's CA."""

import base64
import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import kubexm as k
import support.fleet
from support.certificates import openssl_in
from support.fleet import Fleet
from support.history import write_bundle
from support.planning import prepare, running

HEAD = """\
metadata: {name: demo}
spec:
  hosts:
  - {name: a, address: 192.0.2.1, roles: master}
  - {name: w, address: 192.0.2.2, roles: worker}
"""
PLAIN = "security: {profile: none}"
SECRETS = {"group": "", "resources": ["secrets"]}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """The exit status of a command, and what it printed to stderr."""

    def cli(words):
        try:
            status = k.main([*words.split(), "-f", "c.yaml"])
        except SystemExit as stop:
            status = stop.code
        return status, capsys.readouterr().err

    return cli


def load(*lines, **spec):
    lines = [*lines, *(f"{key}: {json.dumps(value)}" for key, value in spec.items())]
    Path("c.yaml").write_text(HEAD + "".join(f"  {line}\n" for line in lines))
    return k.load_cluster("c.yaml")


def install(*lines, **spec):
    cluster = load(*lines, **spec)
    assert cluster.at().reading.deferred == []
    return k.Installation(k.make_model(cluster, {}, None, "v1.34.3"))


def mounts(made, program=k.API_SERVER):
    return {each.path: each.content for each in made.control_plane.volumes_of(program)}


def policy(*rules, **more):
    return {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": list(rules), **more}


MISTAKES = {
    "security: cis": "spec.security: expected a mapping",
    "security: {profile: cis-1.12}": "write cis or none",
    "security: {encryptSecrets: aescbc}": "spec.security.encryptSecrets",
    "security: {ca: {keyFile: ca.key}}": "certFile: is required beside keyFile",
    "security: {ca: {certFile: .}}": "Is a directory",
    "security: {ca: {certFile: c.yaml}}": "holds no certificate",
    "kubernetes: {audit: true}": "audit: expected a mapping",
    "kubernetes: {audit: {enabled: true, policy: policy.yaml}}": "this is no audit policy",
    "kubernetes: {audit: {enabled: true, policyFile: c.yaml}}": "this is no audit policy",
    "kubernetes: {audit: {policy: a, policyFile: c.yaml}}": "keep one",
    "kubernetes: {audit: {logPath: /var/log/audit.log}}": "/var/log belongs to the system",
    "kubernetes: {audit: {logPath: audit.log}}": "absolute path",
    "kubernetes: {apiServer: {audit: {maxSize: 100M}}}": "apiServer.audit.maxSize",
    "kubernetes: {apiServer: {audit: {enabled: true, policyFileContent: a}}}": "no audit policy",
    "kubernetes: {files: [{content: a}]}": "path: is required",
    "kubernetes: {files: [{path: /etc/a}]}": "give either source",
    "kubernetes: {files: [{path: /etc/a, content: a, source: c.yaml}]}": "give either source",
    "kubernetes: {files: [{path: /etc/a/../b, content: a}]}": "absolute path",
    "kubernetes: {files: [{path: /etc/kubernetes/pki/a, content: a}]}": "mounted already",
    "kubernetes: {files: [{path: /etc/a/b, content: a}, {path: /etc/a, content: b}]}": "collides",
    "containerd: {runtimes: [crun]}": "spec.containerd.runtimes",
    "pools: {gpu: {}}": "no group gpu",
    "dns: [192.0.2.53]": "spec.dns",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_stops_only_the_commands_that_would_apply_it(cli, line):
    load(line)
    for command, wanted in (("validate", 2), ("create --dry-run", 2), ("delete --dry-run", 0)):
        status, said = cli(command)
        assert status == wanted and "line 6: " in said and MISTAKES[line] in said


# The profile.


def parts(made):
    approver = [made.approver] if made.approver.is_wanted() else []
    return {type(each).__name__ for each in [*k.hardening(made.model), *approver]}


PROFILE = {"CisProfile", "EtcdUser", "AuditLog", "Encryption", "KubeletCertificates"}


def test_the_profile_is_on_unless_the_file_opts_out():
    assert (parts(install()), parts(install(PLAIN))) == (PROFILE, set())


def test_the_profile_sets_flags_that_a_waiver_lets_the_file_override():
    made = install("preflight: {skip: profile}", "kubernetes: {schedulerArgs: [profiling=true]}")
    assert made.unsafe_changes() == []
    flags, kubelet = made.control_plane.flags(), made.kubelet.configuration()
    assert parts(made) == PROFILE
    assert [each["profiling"] for each in flags.values()] == ["false", "false", "true"]
    assert flags[k.API_SERVER]["kubelet-certificate-authority"] == "/etc/kubernetes/pki/ca.crt"
    assert kubelet["serverTLSBootstrap"] is kubelet["protectKernelDefaults"] is True
    assert made.kubelet.unit_file().mode == 0o600


@pytest.mark.parametrize(
    ("security", "kubernetes", "off"),
    [
        ({"encryptSecrets": False}, {}, "Encryption"),
        ({}, {"apiserverArgs": ["encryption-provider-config=/etc/pki/own"]}, "Encryption"),
        ({"etcdUser": False}, {}, "EtcdUser"),
        ({"kubeletServingCertificates": False}, {}, "KubeletCertificates"),
        ({}, {"kubeletConfiguration": {"serverTLSBootstrap": False}}, "KubeletCertificates"),
        ({}, {"audit": {"enabled": False}}, "AuditLog"),
        ({}, {"apiServer": {"audit": {"enabled": False}}}, "AuditLog"),
    ],
)
def test_each_part_of_the_profile_can_be_left_out(security, kubernetes, off):
    made = install(security={"profile": "cis", **security}, kubernetes=kubernetes)
    assert parts(made) == PROFILE - {off}


def test_kubelets_that_ask_for_certificates_get_them_approved_but_not_verified():
    made = install(PLAIN, "kubernetes: {kubeletConfiguration: {serverTLSBootstrap: true}}")
    assert parts(made) == {"KubeletCertificates"}
    assert k.KUBELET_CA_FLAG not in made.control_plane.flags()[k.API_SERVER]


def test_settings_that_contradict_the_profile_are_refused(cli):
    lines = ["security: {profile: cis}", "system: {sysctlParams: {kernel.panic: 0}}"]
    load(*lines)
    assert "would not start under the CIS profile with kernel.panic at 0" in cli("validate")[1]
    load(*lines, "kubernetes: {kubeletConfiguration: {protectKernelDefaults: false}}")
    assert cli("validate")[0] == 0
    kubernetes = {"kubeletConfiguration": {"serverTLSBootstrap": False}}
    load(security={"kubeletServingCertificates": True}, kubernetes=kubernetes)
    assert "needs serverTLSBootstrap" in cli("validate")[1]


def test_init_writes_the_profile(cli):
    assert k.main(["init", "192.0.2.1", "-o", "c.yaml"]) == 0
    assert k.load_cluster("c.yaml").security.profile == "cis"
    status, said = cli("validate")
    assert status == 0 and "warning" not in said


# The audit log.


def test_kubekey_s_switch_gives_the_default_policy_and_a_log_on_the_host():
    made = install(PLAIN, "kubernetes: {audit: {enabled: true}}")
    assert made.spec.warnings == []
    assert mounts(made) == {
        k.AUDIT_POLICY: k.DEFAULT_AUDIT_POLICY,
        "/var/log/kubernetes/audit": None,
    }
    volumes = made.control_plane.cluster_configuration()["apiServer"]["extraVolumes"]
    assert [each["readOnly"] for each in volumes] == [True, False]


@pytest.mark.parametrize("key", ["policyFileContent", "policyFile"])
def test_go_kubexm_s_keys(key):
    text = yaml.safe_dump(policy({"level": "Metadata"}))
    Path("p.yaml").write_text(text)
    audit = {"enabled": True, "logPath": "/srv/log/a.log", "maxAge": 1, "maxBackups": 2}
    audit.update({"maxSize": 3, key: "p.yaml" if key == "policyFile" else text})
    made = install(PLAIN, kubernetes={"apiServer": {"audit": audit}})
    flags = made.control_plane.flags()[k.API_SERVER]
    found = [flags[f"audit-log-{name}"] for name in ("path", "maxage", "maxbackup", "maxsize")]
    assert found == ["/srv/log/a.log", "1", "2", "3"] and made.spec.warnings == []
    assert mounts(made) == {flags["audit-policy-file"]: text, "/srv/log": None}


def test_a_log_on_stdout_mounts_no_folder():
    made = install(PLAIN, "kubernetes: {audit: {enabled: true, logPath: '-'}}")
    assert list(mounts(made)) == [k.AUDIT_POLICY]


def test_settings_need_the_switch_only_without_the_profile(cli):
    load(PLAIN, "kubernetes: {audit: {maxAge: 7}}")
    status, said = cli("validate")
    assert status == 2 and "lacks enabled: true" in said
    for profile in (["security: {profile: cis}"], []):
        made = install(*profile, "kubernetes: {audit: {maxAge: 7}}")
        assert made.control_plane.flags()[k.API_SERVER]["audit-log-maxage"] == "7"


def test_a_changed_policy_makes_another_static_pod():
    def settings(level):
        audit = {"enabled": True, "policy": policy({"level": level})}
        made = install(kubernetes={"audit": audit})
        (daemon,) = made.control_plane.daemons(made.model.primary)
        return json.loads(daemon.settings)[k.API_SERVER]

    assert settings("None") == settings("None") != settings("Metadata")


@pytest.mark.parametrize(
    ("document", "said"),
    [
        ("rules: [", "cannot be read"),
        ("- level: None", "no audit policy"),
        ("a: b\n---\nc: d", "no audit policy"),
        (policy(), "no audit policy"),
        (policy({"level": "None"}, apiVersion="audit.k8s.io/v1beta1"), "no audit policy"),
        (policy({"level": "None"}, omitStages=["Received"]), "omitStages of the policy"),
        (policy("Metadata"), "rule 1 must be a mapping"),
        (policy({"level": "None"}, {"level": "metadata"}), "rule 2 needs a level"),
        (policy({"level": "None", "verb": ["get"]}), "did you mean verbs"),
        (policy({"level": "None", "verbs": "get"}), "must be a list"),
        (policy({"level": "None", "resources": ["secrets"]}), "must be a mapping"),
        (policy({"level": "None", "resources": [SECRETS], "nonResourceURLs": ["/"]}), "two rules"),
        (policy({"level": "None", "users": [{"a": "b"}]}), "a list of words"),
        (policy({"level": "None", "nonResourceURLs": ["healthz"]}), "must begin with /"),
        (policy({"level": "None", "nonResourceURLs": ["/a*b"]}), "only at its end"),
        (policy({"level": "None", "resources": [{"group": "apps/v1"}]}), "with its version"),
        (policy({"level": "None", "resources": [{"resourceNames": ["a"]}]}), "resources too"),
    ],
)
def test_a_policy_that_is_not_one(document, said):
    with pytest.raises(k.Mistake, match=said):
        k.audit_rules(document if isinstance(document, str) else json.dumps(document))


@pytest.mark.parametrize(
    ("first", "number"),
    [
        ({"level": "Request"}, 1),
        ({"level": "Request", "resources": [{"group": ""}]}, 1),
        ({"level": "Request", "resources": [{"resources": ["*"]}]}, 1),
        ({"level": "Request", "resources": [{"resources": ["secrets/*"]}]}, 1),
        ({"level": "Request", "resources": [{"group": "apps"}]}, 2),
        ({"level": "Request", "nonResourceURLs": ["/api*"]}, 2),
        ({"level": "Metadata", "resources": [SECRETS]}, 0),
        ({"level": "None"}, 0),
        ({"level": "Metadata", "resources": [SECRETS], "verbs": ["get"]}, 2),
        ({"level": "Metadata", "resources": [SECRETS], "namespaces": ["default"]}, 2),
        ({"level": "Metadata", "resources": [{**SECRETS, "resourceNames": ["a"]}]}, 2),
        ({"level": "Metadata", "resources": [{**SECRETS, "group": "core"}]}, 2),
    ],
)
def test_the_first_rule_that_records_secrets_is_a_mistake(first, number):
    audit = {"enabled": True, "policy": policy(first, {"level": "RequestResponse"})}
    found = load(kubernetes={"audit": audit}).at().reading.deferred
    assert len(found) == bool(number)
    assert all(f"rule {number} can put Secrets'" in each.text for each in found)


def test_the_default_policy_records_bodies_only_of_rights():
    rules = yaml.safe_load(k.DEFAULT_AUDIT_POLICY)["rules"]
    with_bodies = [rule["resources"] for rule in rules if rule["level"].startswith("Request")]
    assert with_bodies == [[{"group": "rbac.authorization.k8s.io"}]]
    assert rules[-1] == {"level": "Metadata"}
    assert k.rule_that_records_secrets(k.audit_rules(k.DEFAULT_AUDIT_POLICY)) == 0


# Files, and flags that name them.


def test_a_file_is_mounted_for_the_programs_that_name_it(cli):
    Path("oidc.pem").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    files = [
        {"path": "/etc/site/oidc.pem", "source": "oidc.pem"},
        {"path": "/etc/site/scheduler.yaml", "content": {"kind": "A"}},
        {"path": "/etc/other/oidc.pem", "content": "named by no flag"},
    ]
    flags = {"schedulerArgs": ["config=/etc/site/scheduler.yaml"]}
    flags["apiserverArgs"] = ["oidc-ca-file=/etc/site/oidc.pem"]
    made = install(PLAIN, kubernetes={"files": files, **flags})
    assert list(mounts(made).values()) == ["one\ntwo\n", "named by no flag"]
    assert json.loads(mounts(made, k.SCHEDULER)["/etc/site/scheduler.yaml"]) == {"kind": "A"}
    assert not mounts(made, k.CONTROLLER_MANAGER) and cli("validate") == (0, "")
    placed = {file.path: file.mode for file in made.control_plane.files()}
    volumes = made.control_plane.volumes_of(*k.CONTROL_PLANE_IMAGES)
    assert [placed.pop(each.host_path) for each in volumes] == [0o600] * 3


def test_a_file_may_not_lie_where_kubexm_mounts_its_own(cli):
    for path in (k.AUDIT_POLICY, k.ENCRYPTION_CONFIG):
        load("security: {profile: cis}", kubernetes={"files": [{"path": path, "content": "a"}]})
        status, said = cli("validate")
        assert status == 2 and f"mounts something at {path}" in said


def test_a_missing_source_stops_create_before_it_connects(cli, monkeypatch):
    monkeypatch.setattr(k.RuntimeBuilder, "build", lambda *_: pytest.fail("it connected"))
    load("kubernetes: {files: [{path: /etc/site/a, source: gone.pem}]}")
    status, said = cli("create")
    assert status == 2 and "gone.pem, which cannot be read" in said


@pytest.mark.parametrize(
    ("key", "flag", "fix"),
    [
        ("apiserver", "oidc-ca-file=/etc/oidc/ca.pem", "kubernetes.files"),
        ("apiserver", "oidc-ca-file=/etc/kubernetes/pki-old/ca.pem", "kubernetes.files"),
        ("apiserver", "oidc-ca-file=/etc/kubernetes/pki/../ca.pem", "kubernetes.files"),
        ("apiserver", "--authentication-config=/etc/kubernetes/auth.yaml", "kubernetes.files"),
        ("apiserver", "audit-log-path=/var/log/audit.log", "kubernetes.audit"),
        ("apiserver", "audit-log-path=/etc/kubernetes/pki/audit.log", "kubernetes.audit"),
        ("apiserver", "audit-log-path=audit.log", "kubernetes.audit"),
        ("apiserver", "oidc-ca-file=ca.pem", "kubernetes.files"),
        ("apiserver", "tls-sni-cert-key=/etc/pki/a.crt,/etc/a.key:a.test", "/etc/a.key"),
        ("apiserver", "tls-sni-cert-key=/etc/pki/a.crt,/etc/pki/a.key:a.test,b.test", ""),
        ("apiserver", "runtime-config=api/all=true", ""),
        ("scheduler", "tls-cert-file=/etc/kubernetes/pki/a.crt", "kubernetes.files"),
        ("controllerManager", "cloud-config=/etc/cloud.conf", "kubernetes.files"),
        ("controllerManager", "kubeconfig=/etc/kubernetes/controller-manager.conf", ""),
        ("apiserver", "oidc-ca-file=/etc/kubernetes/pki/oidc.pem", ""),
        ("apiserver", "oidc-username-prefix=/people/", ""),
        ("apiserver", "audit-log-path=-", ""),
        ("apiserver", "audit-log-path=/dev/stdout", ""),
    ],
)
def test_a_flag_that_names_a_path_outside_every_mount(cli, key, flag, fix):
    load(kubernetes={f"{key}Args": [flag]})
    status, said = cli("validate")
    assert status == (2 if fix else 0) and fix in said


def test_a_cluster_that_already_runs_with_such_a_flag_is_not_refused():
    flag = "audit-log-path=/var/log/audit.log"
    cluster = load(kubernetes={"apiserverArgs": [flag]})
    assert prepare("create", cluster, running(cluster, a={"path_flags": [flag]})).is_running
    with pytest.raises(k.InputError, match="outside every mount"):
        prepare("create", cluster, running(cluster, a={"path_flags": [f"{flag}.old"]}))


# The site's CA.


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """The text of certificates and keys, by their files' names."""
    folder = tmp_path_factory.mktemp("ca")
    openssl = openssl_in(folder)

    def issue(name, key="ec -pkeyopt ec_paramgen_curve:P-256", issuer="", is_ca="TRUE", days=800):
        signer = f"-CA {issuer}.crt -CAkey {issuer}.key" if issuer else ""
        openssl(
            f"req -x509 -config empty.cnf -newkey {key} -nodes -keyout {name}.key -out {name}.crt "
            f"-subj /CN={name} -days {days} {signer} "
            f"-addext basicConstraints=critical,CA:{is_ca}"
        )

    issue("root")
    issue("middle", issuer="root")
    issue("leaf", issuer="root", is_ca="FALSE")
    issue("brief", days=30)
    issue("outliving", issuer="brief")
    issue("edwards", "ed25519")
    issue("rsa", "rsa:2048")
    openssl("ec -in root.key -out sec1.key")
    openssl("ec -in root.key -aes128 -passout pass:secret -out locked-sec1.key")
    openssl("pkey -in root.key -aes128 -passout pass:secret -out locked.key")
    openssl("x509 -in root.crt -text -out described.crt")
    texts = {path.name: path.read_text() for path in folder.iterdir()}
    return {**texts, "damaged.crt": texts["root.crt"].replace("\nMII", "\nAII", 1)}


def write_ca(pem, certificates, key, encode=str.encode, **spec):
    Path("ca.crt").write_bytes(encode("".join(pem[f"{n}.crt"] for n in certificates.split())))
    Path("ca.key").write_bytes(encode(pem[f"{key}.key"]))
    return load("security: {ca: {certFile: ca.crt, keyFile: ca.key}}", **spec)


@pytest.mark.parametrize(
    ("certificates", "key", "said"),
    [
        ("root", "root", ""),
        ("rsa", "rsa", ""),
        ("described", "sec1", ""),
        ("middle root", "middle", ""),
        ("root", "middle", "is not the key of the first certificate"),
        ("root", "rsa", "is not the key of the first certificate"),
        ("middle root", "root", "is not the key of the first certificate"),
        ("root middle", "middle", "put the cluster's CA first"),
        ("middle rsa", "middle", "was not issued by the next"),
        ("leaf root", "leaf", "certificate 1 may not sign others"),
        ("damaged", "root", "certificate 1 is damaged"),
        ("root", "locked", "without a passphrase"),
        ("root", "locked-sec1", "without a passphrase"),
        ("brief", "brief", "before the certificates that it would sign"),
        ("outliving brief", "outliving", "certificate 2 ends on"),
        ("edwards", "edwards", "only with RSA and ECDSA"),
    ],
)
def test_a_ca_and_its_key(cli, pem, certificates, key, said):
    write_ca(pem, certificates, key)
    status, err = cli("validate")
    assert (status, bool(err)) == ((2, True) if said else (0, False)) and said in err
    assert pem[f"{key}.key"].splitlines()[1] not in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows_reach_the_hosts_as_kubernetes_writes_them(pem, encoding):
    def encode(text):
        return text.replace("\n", "\r\n").encode(encoding)

    cluster = write_ca(pem, "middle root", "middle", encode)
    assert cluster.security.ca.cert_file == [pem["middle.crt"], pem["root.crt"]]
    assert cluster.ca_key().reveal() == pem["middle.key"]


def test_an_expired_ca_is_refused(pem, monkeypatch):
    cluster, later = write_ca(pem, "root", "root"), k.time.time() + 801 * 86400
    monkeypatch.setattr(k.time, "time", lambda: later)
    with pytest.raises(k.InputError, match="is valid only from"):
        cluster.ca_key()


@pytest.mark.parametrize(
    ("name", "validity", "status"),
    [("brief", "29d", 0), ("brief", "31d", 2), ("root", "799d", 0), ("root", "801d", 2)],
)
def test_a_ca_must_outlast_the_file_s_validity(cli, pem, name, validity, status):
    write_ca(pem, name, name, kubernetes={"certificateValidity": validity})
    got, said = cli("validate")
    assert got == status and ("certificate 1 ends on" in said) == bool(status)


def test_a_ca_that_ends_early_stops_a_new_cluster_but_not_a_running_one(pem, tmp_path, capsys):
    cluster = write_ca(pem, "brief", "brief")
    fleet, bundle = Fleet(k, cluster, "v1.34.3"), write_bundle(k, tmp_path / "b", "v1.34.3")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support.fleet, "NOW", k.time.time())  # when the certificates were made
        assert fleet.run("create", "--bundle", bundle) == 2 and fleet.graph is None
    assert "before the certificates that it would sign" in capsys.readouterr().err
    held = {k.CLUSTER_CA: pem["brief.crt"]}
    assert prepare("create", cluster, running(cluster, a={"authorities": held})).is_running


@pytest.mark.parametrize("years", [1, 9, 10, 30])
def test_kubeadm_s_own_cas_outlast_what_they_sign(years):
    made = install(kubernetes={"certificateValidity": f"{years * 8760}h"})
    settings = made.control_plane.cluster_configuration()
    of_cas = k.seconds_in(settings.get("caCertificateValidityPeriod", "87600h"))  # its default
    assert of_cas > k.seconds_in(settings["certificateValidityPeriod"]) == years * 8760 * 3600


def test_only_the_first_certificate_issues_logins_and_clients_get_the_chain(pem):
    made = k.Installation(k.make_model(write_ca(pem, "middle root", "middle"), {}))
    chain = pem["middle.crt"] + pem["root.crt"]
    assert made.find(k.SiteAuthority).steps()[1].content == pem["middle.crt"]
    flag = made.control_plane.flags()[k.CONTROLLER_MANAGER]["root-ca-file"]
    assert mounts(made, k.CONTROLLER_MANAGER) == {flag: chain}
    own = base64.b64encode(pem["middle.crt"].encode()).decode()
    issued = support.fleet.ADMIN_CONF.replace("Q0E=", own)
    clusters = yaml.safe_load(made.control_plane.portable_kubeconfig(issued))["clusters"]
    trusted = {each["cluster"]["certificate-authority-data"] for each in clusters}
    assert trusted == {base64.b64encode(chain.encode()).decode()}


def test_a_running_cluster_needs_no_key_but_keeps_its_ca(cli, pem):
    cluster = write_ca(pem, "root", "root")
    Path("ca.key").unlink()
    status, said = cli("validate")
    assert status == 0 and "there is no key" in said
    states = running(cluster, a={"authorities": {k.CLUSTER_CA: pem["root.crt"]}})
    assert prepare("create", cluster, states).is_running
    states["a"] = replace(states["a"], authorities={k.CLUSTER_CA: pem["rsa.crt"]})
    with pytest.raises(k.InputError, match="not the CA that the cluster has"):
        prepare("create", cluster, states)


# Kubeconfigs for people.


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--user ann", "needs -o FILE"),
        ("--group dev -o k", "need --user"),
        ("--valid 8h -o k", "need --user"),
        ("--user ann --group system:masters -o k", "Kubernetes' own"),
        ("--user system:node:a -o k", "Kubernetes' own"),
        ("--user ann --group dev,ops -o k", "is not a name"),
        (f"--user {'n' * 65} -o k", "is not a name"),
        ("--user ann -o none/k", "a folder that exists"),
        ("--user ann -o c.yaml", "is the cluster file"),
        *((f"--user a -o k --valid {v}", "not a duration") for v in ("8", "30s", "1y", "3651d")),
    ],
)
def test_kubeconfig_s_arguments(cli, words, said):
    load()
    status, err = cli(f"kubeconfig {words} --dry-run")
    assert status == 2 and said in err


def test_a_person_s_kubeconfig_lasts_eight_hours_unless_told_otherwise(cli):
    cluster = load()
    assert cli("kubeconfig --user ann@example.com --group a --valid 1d -o k --dry-run")[0] == 0
    made = prepare("kubeconfig", cluster, running(cluster), user="ann", output=Path("k"))
    script = made.control_plane.issue_kubeconfig_script("ann", ["a", "b"], made.options.valid)
    assert "--client-name=ann --org=a --org=b --validity-period 28800s" in script
    assert k.lifetime("1d12h") == 36 * 3600
