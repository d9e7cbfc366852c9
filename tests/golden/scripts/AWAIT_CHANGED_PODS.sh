began=/var/lib/kubexm/previous/began logs=
pause() {
  sleep 0.5
  logs=$(for name in PODS; do
    find /var/log/pods/kube-system_"$name"-* -name '*.log' -newer $began 2>/dev/null || :
  done; echo "$logs")
  logs=$(echo "$logs" | sort -u)
  if echo "$logs" | sed 's|/[^/]*$||' | uniq -c | grep '^ *[4-9] '; then
    echo 'it keeps crashing'; exit 1
  fi
}
for pod in PODS; do
  new=/etc/kubernetes/manifests/$pod.yaml old=/var/lib/kubexm/previous/$pod.yaml
  [ "$(cat "$new" 2>&-)" != "$(cat "$old" 2>&-)" ] || continue
  until started_since "$pod"-HOST $began; do pause; done
done
until { IS_HEALTHY; } >/dev/null 2>&1; do pause; done
