for program in PROGRAMS; do
  [ -x "$program" ] || { echo "the runtime $program is not installed" >&2; exit 1; }
done
draft=$(mktemp /var/lib/kubexm/containerd-XXXXXX); trap 'rm -f "$draft"' EXIT
PRINT >"$draft"
merged=$(containerd --config "$draft" config dump)
echo "$merged" | grep -qF -e RUNC || {
  echo 'a file in /etc/containerd/conf.d would replace all settings for Kubernetes' >&2; exit 1
}
echo "$merged" | grep -qF -e PAUSE || echo masked
