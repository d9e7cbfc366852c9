rm -f "$STATE/unproved"
