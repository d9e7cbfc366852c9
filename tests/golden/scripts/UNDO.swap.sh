swapon -a || :
