trap 'systemctl start kubelet' EXIT; systemctl stop kubelet
for pod in PODS; do
  TERMINATE || :
  for _ in $(seq 120); do [ -n "$(container_of "$pod"-HOST)" ] || break; sleep 0.25; done
done
