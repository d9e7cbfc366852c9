own_file /root/.kube/config; ln -s /etc/kubernetes/admin.conf /root/.kube/config
