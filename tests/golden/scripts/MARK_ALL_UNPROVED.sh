echo all >"$STATE/unproved"; sync "$STATE/unproved"
