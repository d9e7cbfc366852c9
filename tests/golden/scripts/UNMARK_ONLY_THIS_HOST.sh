[ -s "$STATE/unproved" ] || rm -f "$STATE/unproved"
