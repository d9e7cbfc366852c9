# Keeps kubexm's block in /etc/hosts, also after cloud-init has rewritten that file, and in the
# copies that host-network pods took when they started. With "check", fails if anything differs.
set -e
block=$(echo '# BEGIN kubexm'; cat /etc/kubexm/endpoint /etc/kubexm/hosts; echo '# END kubexm')
range='/^# BEGIN kubexm$/,/^# END kubexm$/'
for file in /etc/hosts /var/lib/kubelet/pods/*/etc-hosts; do
  current=$(sed -n "${range}p" "$file" 2>/dev/null) || :
  [ "$file" = /etc/hosts ] || [ -n "$current" ] || continue
  [ "$current" != "$block" ] || continue
  [ "$1" != check ] || exit 1
  case $current in
    '' | *'# END kubexm') ;;
    *) echo "$file has lost its '# END kubexm' line; put it back" >&2; exit 1 ;;
  esac
  rest=$(sed "${range}d" "$file")
  cp -p "$file" "$file.kubexm"
  printf '%s\n%s\n' "$rest" "$block" >"$file.kubexm"
  sync "$file.kubexm"
  # A file that is mounted somewhere can only be rewritten in place.
  if [ "$file" != /etc/hosts ] || [ -L "$file" ] || ! mv "$file.kubexm" "$file" 2>/dev/null; then
    cat "$file.kubexm" >"$file"; rm "$file.kubexm"
  fi
done
