kubeadm token create --kubeconfig /etc/kubernetes/admin.conf --ttl 2h --description DESCRIPTION
base64 -w0 /etc/kubernetes/pki/ca.crt
