HOME=FOLDER helm upgrade --install NAME FOLDER/chart.tgz NAMESPACE --kubeconfig /etc/kubernetes/admin.conf OPTIONS
