IS_LOADED || modprobe NAME
