[ -f PATH ]; [ "$(stat -c %a PATH)" = MODE ]
[ "$(sha256sum <PATH)" = DIGEST'  -' ]
