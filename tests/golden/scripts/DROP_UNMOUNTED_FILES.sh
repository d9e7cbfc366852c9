for file in /etc/kubexm/mounted/*; do
  grep -qsF -e "$file" /etc/kubernetes/manifests/*.yaml || rm -f "$file"
done
