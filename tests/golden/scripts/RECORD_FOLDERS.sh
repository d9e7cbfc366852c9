for tree in TREES; do
  if noted "tree $tree" || noted "contents $tree" || noted "kept $tree"; then continue; fi
  IF_UNRECORDED
  if [ ! -e "$tree" ]; then own_folder "${tree%/*}"; note "tree $tree"
  elif find "$tree/" ! -type d | grep -q .; then
    [ "$tree" != ETCD_DATA ] || [ -e "$tree/member" ] || note "tree $tree/member"
    case $tree in /etc/kubernetes | /etc/kubexm | /var/lib/kubelet)
      count=$(find "$tree/" -mindepth 1 -printf . | wc -c)
      theirs=$(find "$tree/" -mindepth 1 -printf 'theirs %p\n' | head -n 1000)
      if [ "$(printf '%s\n' "$theirs" | grep -c '^theirs /')" = "$count" ] &&
        [ "$(printf '%s\n' "$theirs" | wc -l)" = "$count" ]; then
        jot "$theirs"; note "listed $tree"
      fi ;;
    esac
    note "kept $tree"
  else note "contents $tree"; fi
done
