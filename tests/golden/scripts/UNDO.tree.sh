rmdir SUBJECT 2>/dev/null || :
