for file in PATHS; do echo "==> $file"; cat "$file"; done
