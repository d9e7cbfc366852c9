{ echo; timeout 20 sh -c COMMAND 2>&1 || :; } | tail -c SIZE | sed 1d
