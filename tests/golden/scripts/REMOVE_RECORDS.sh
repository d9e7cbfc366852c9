find /var/lib/kubexm -mindepth 1 -maxdepth 1 ! -name applied ! -name cluster.json -exec rm -rf {} +
rm -rf /var/lib/kubexm/cluster.json /var/lib/kubexm
