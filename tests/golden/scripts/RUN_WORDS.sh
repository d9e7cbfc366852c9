keep() { timeout $((LIMIT + 6)) cat | { head -c MOST; cat >/dev/null; }; }
run() { set +e; timeout -k 5 LIMIT WORDS 3>&- 4>&- 5>&-; echo $? >&4; }
exec 5>&1
status=$({ { run 2>&1 >&3 | keep >&2; } 3>&1 | keep >&5; } 4>&1)
exit "$status"
