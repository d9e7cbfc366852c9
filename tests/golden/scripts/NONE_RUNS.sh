[ -z "$(running)" ]
