printf %s TEXT
