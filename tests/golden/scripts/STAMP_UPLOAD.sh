mkdir -p "$STATE/stamps"; : >STAMP
