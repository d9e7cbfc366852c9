[ ! -e PATH ] || ! noted 'file 'PATH || exit 1
