# Three control planes and a worker that pass the CIS benchmark. docs/security.md explains each part.
apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata:
  name: hardened
spec:
  hosts:
    - {name: node1, address: 192.0.2.11, roles: [control-plane, etcd]}
    - {name: node2, address: 192.0.2.12, roles: [control-plane, etcd]}
    - {name: node3, address: 192.0.2.13, roles: [control-plane, etcd]}
    - {name: node4, address: 192.0.2.14, roles: [worker]}
  security:
    profile: cis
    # For a new cluster only:
    # ca: {certFile: site-ca.pem, keyFile: site-ca.key}
  kubernetes:
    autoRenewCerts: true
    # From here on: what the benchmark does not score, since it depends on your workloads.
    podPidsLimit: 4096
    kubeletConfiguration:
      seccompDefault: true
    apiserverArgs:
      enable-admission-plugins: DenyServiceExternalIPs  # kubexm adds NodeRestriction
      admission-control-config-file: /etc/kubernetes/admission.yaml
    files:
      - path: /etc/kubernetes/admission.yaml
        content:
          apiVersion: apiserver.config.k8s.io/v1
          kind: AdmissionConfiguration
          plugins:
            - name: PodSecurity
              configuration:
                apiVersion: pod-security.admission.config.k8s.io/v1
                kind: PodSecurityConfiguration
                defaults: {enforce: baseline, warn: restricted}
                exemptions:
                  namespaces: [kube-system]  # with flannel, add kube-flannel
