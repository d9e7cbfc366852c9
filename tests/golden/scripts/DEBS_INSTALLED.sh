for package in NAMES; do
  dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null | grep -qx installed || exit 1
done
