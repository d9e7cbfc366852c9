systemctl show -p ActiveState -p UnitFileState UNIT
SET_DIGEST
[ "$(cat "$STATE"/stamps/STAMP 2>/dev/null)" != "${digest:?}" ] || echo current
