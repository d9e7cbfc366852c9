(for file in PATHS; do [ ! -e "$file" ] || exit 0; done; exit 1)
