digest=$(find FILES -type f -size -1024k -exec sha256sum {} + \
  -o -type f -printf '%p %s %T@\n' 2>/dev/null | sort | sha256sum)
