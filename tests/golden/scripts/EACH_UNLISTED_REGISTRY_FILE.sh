for file in /etc/containerd/certs.d/*/*; do
  { [ -e "$file" ] && noted "file $file"; } || continue
  case " "LISTED" " in *" $file "*) ;; *) ACTION ;; esac
done
