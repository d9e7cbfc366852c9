for tree in TREES; do
  if noted "tree $tree" || noted "contents $tree" || noted "kept $tree"; then continue; fi
  IF_UNRECORDED
  if [ ! -e "$tree" ]; then own_folder "${tree%/*}"; note "tree $tree"
  elif find "$tree/" ! -type d | grep -q .; then note "kept $tree"
  else note "contents $tree"; fi
done
