COMMAND 2>/dev/null || :
