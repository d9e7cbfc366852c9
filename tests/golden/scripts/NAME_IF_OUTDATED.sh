{ [ "$(stat -c %a PATH)" = MODE ] &&
  { [ -e STAMP ] || [ "$(sha256sum <PATH)" = DIGEST'  -' ]; }
} 2>/dev/null || echo NUMBER
