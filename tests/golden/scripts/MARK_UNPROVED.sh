[ -e "$STATE/unproved" ] || [ ! -e "$STATE/cluster.json" ] ||
  { : >"$STATE/unproved"; sync "$STATE/unproved"; }
