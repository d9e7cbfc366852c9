(
PROBE
) 2>/dev/null || :; echo MARK
