end() {
  for task in $(running); do ctr -n k8s.io tasks kill -s "$1" "${task##*/}" 2>/dev/null || :; done
  last=$(($(date +%s) + $2))
  while [ -n "$(running)" ]; do [ "$(date +%s)" -lt $last ] || return 1; sleep 0.25; done
}
systemctl start containerd
if ! end TERM GRACE; then
  for task in $(running); do
    grep -so 'cri.sandbox-name":"[^"]*' "$task/config.json" | cut -d'"' -f3
  done
  end KILL 30 || { echo 'some containers outlive SIGKILL; is a volume hung?' >&2; exit 1; }
fi
timeout 60 sync || :
