said=$(DRAIN 2>&1) || {
  printf '%s\n' "$said" | grep -iE 'error|cannot' | sort -u | tail -n 10 >&2; exit 1
}
