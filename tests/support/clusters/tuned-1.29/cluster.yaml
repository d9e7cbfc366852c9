apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata: {name: golden}
spec:
  global: {skipPreflight: true}
  hosts:
    - {name: cp1, address: 192.0.2.11, roles: [control-plane]}
    - {name: w1, address: 192.0.2.12, roles: [worker]}
    - name: rocky
      address: 192.0.2.20
      roles: [worker]
      labels: {disk: ssd}
      taints: [{key: gpu, value: "yes"}]
  kubernetes:
    version: v1.29.4
    clusterName: other
    autoRenewCerts: true
    proxyMode: ipvs
    masqueradeAll: true
    maxPods: 100
    nodeCidrMaskSize: 25
    featureGates: {RotateKubeletServerCertificate: true}
    apiserverCertExtraSans: ["*.example.com", 203.0.113.5]
    apiserverArgs: ["oidc-username-prefix=$(a) 'b': #", feature-gates=A=true]
    controllerManagerArgs: {bind-address: 0.0.0.0}
    schedulerArgs: [secure-port=10269]
    kubeletArgs: ['provider-id=a "b" %n \ $HOME']
    kubeProxyArgs: [v=1]
    kubeletConfiguration: {failSwapOn: false, systemReserved: {cpu: 100m}}
    kubeProxyConfiguration: {ipvs: {strictARP: true}}
  security: {profile: none}
  system:
    ntpServers: [cp1, time.example.com]
    timezone: Asia/Tokyo
    modules: [nf-conntrack]
    sysctlParams: {net.ipv4.ip_local_port_range: "20000  29999"}
    debs: [socat]
    rpms: [socat]
