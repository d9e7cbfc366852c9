[ -n "$(find MARKER -mtime -3 2>/dev/null)" ]
