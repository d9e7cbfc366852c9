if IS_USED && [ ! -d /var/lib/kubexm/previous ]; then
  cat /var/lib/kubexm/applied/loaded-keys 2>/dev/null || :
fi
