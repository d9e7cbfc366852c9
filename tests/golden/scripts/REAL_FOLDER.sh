[ ! -d PATH ] || readlink -f PATH
