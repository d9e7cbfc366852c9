for range in RANGES; do
  for store in --permanent ''; do
    ! firewall-cmd $store --get-zone-of-source="$range" >/dev/null 2>&1 || continue
    IF_UNTRUSTED
    [ -z "$store" ] || note "firewalld $range"
    firewall-cmd -q $store --zone=trusted --add-source="$range"
  done
done
