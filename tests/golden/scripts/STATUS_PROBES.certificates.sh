first() { sed -n '/BEGIN CERT/,${/END CERT/q; /-----/!p}' | tr -d '\n'; echo; }
serving=kubelet.crt
! grep -q '^serverTLSBootstrap: true' /var/lib/kubelet/config.yaml ||
  serving=kubelet-server-current.pem
for file in /etc/kubernetes/pki/*.crt /etc/kubernetes/pki/*/*.crt \
  /var/lib/kubelet/pki/kubelet-client-current.pem /var/lib/kubelet/pki/$serving; do
  [ ! -s "$file" ] || { printf '%s ' "$file"; first <"$file"; }
done
grep -ls client-certificate-data /etc/kubernetes/*.conf | while read -r file; do
  printf '%s ' "$file"; sed -n 's/.*client-certificate-data: //p' "$file" | base64 -d | first
done
