issued=$(kubeadm kubeconfig user --config /etc/kubexm/kubeadm.yaml --org system:nodes \
  --client-name system:node:NODE)
for part in $(echo "$issued" | sed -n 's/.*client-.*-data: //p'); do
  echo "$part" | base64 -d
done
