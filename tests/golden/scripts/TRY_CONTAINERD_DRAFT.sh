draft=/var/lib/kubexm/containerd-draft.toml; trap 'rm -f $draft' EXIT
for program in PROGRAMS; do
  [ -x "$program" ] || { echo "the runtime $program is not installed" >&2; exit 1; }
done
merged=$(containerd --config $draft config dump)
echo "$merged" | grep -qF -e PAUSE || {
  echo 'a file in /etc/containerd/conf.d would replace all settings for Kubernetes' >&2; exit 1
}
