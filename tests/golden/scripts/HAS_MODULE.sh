[ -d /sys/module/NAME ]
