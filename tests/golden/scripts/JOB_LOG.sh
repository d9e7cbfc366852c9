cat "$STATE"/jobs/NAME.log
