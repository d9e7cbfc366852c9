# Three control planes, each an etcd member, and three workers. With no balancer named, every
# worker runs a small haproxy in front of all the API servers.
apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata:
  name: production
spec:
  global:
    user: ops
    sudoPassword: {env: SUDO_PASSWORD}
    knownHostsFile: known_hosts
  hosts:
    - {name: plane1, address: 192.0.2.11}
    - {name: plane2, address: 192.0.2.12}
    - {name: plane3, address: 192.0.2.13}
    - {name: worker1, address: 192.0.2.21}
    - {name: worker2, address: 192.0.2.22}
    - name: worker3
      address: 192.0.2.23
      labels: {example.com/disk: ssd}
      taints:
        - {key: dedicated, value: database, effect: NoSchedule}
  roleGroups:
    control-plane: ["plane[1:3]"]
    worker: ["worker[1:3]"]
  # For one floating address instead of haproxy:
  # controlPlaneEndpoint: {internalLoadbalancer: kube-vip, address: 192.0.2.10}
  kubernetes:
    version: v1.36.4
    autoRenewCerts: true
    apiserverCertExtraSans: [k8s.example.com]
    kubeletConfiguration:
      systemReserved: {cpu: 200m, memory: 512Mi}
  etcd:
    backupPeriod: 360  # minutes between snapshots
    keepBackupNumber: 8
