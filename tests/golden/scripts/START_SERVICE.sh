note ENTRY
SET_DIGEST
systemctl -q enable UNIT  # reloads systemd too
systemctl VERB UNIT
mkdir -p "$STATE/stamps"; echo "${digest:?}" >"$STATE"/stamps/STAMP
