for range in RANGES; do
  ! ufw show added | sed 's/ comment .*//' | grep -qxF "ufw allow from $range" || continue
  IF_UNTRUSTED
  note "ufw $range"; ufw allow from "$range"
done
