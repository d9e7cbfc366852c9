for pod in PODS; do
  new=/etc/kubernetes/manifests/$pod.yaml old=/var/lib/kubexm/previous/$pod.yaml
  [ "$(cat "$new" 2>&-)" != "$(cat "$old" 2>&-)" ] || continue
  until started_since "$pod"-HOST /var/lib/kubexm/previous/began; do sleep 0.5; done
done
until { IS_HEALTHY; } >/dev/null 2>&1; do sleep 0.5; done
