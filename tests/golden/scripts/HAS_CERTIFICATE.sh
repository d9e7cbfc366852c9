{ [ -s FILE.crt ] && [ -s FILE.key ]; } || exit 1
