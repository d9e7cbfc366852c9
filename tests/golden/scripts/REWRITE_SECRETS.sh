secrets=$(LIST)
[ -n "$secrets" ] || exit 0
said=$(echo "$secrets" | PATCH 2>&1 >/dev/null) ||
  ! echo "$said" | grep -v '(NotFound)' >&2
